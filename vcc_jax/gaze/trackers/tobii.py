"""Tobii's exports: Pro Lab's for a screen or for glasses' snapshots, and those of Studio 2 and 3."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from vcc_jax.column_roles import COMMAND_OPTION, Columns, Role, bare_name
from vcc_jax.errors import UserError
from vcc_jax.gaze.clocks import Series, likely_seconds, sample_interval, usual_value
from vcc_jax.gaze.spellings import (
    CAMERA_FRACTIONS,
    CAMERA_PIXELS,
    IMAGE_FRACTIONS,
    IMAGE_PIXELS,
    SCREEN_PIXELS,
    SURFACE_FRACTIONS,
    SURFACE_PIXELS,
    in_one_spelling,
    stated_seconds,
    word_keys,
)
from vcc_jax.gaze.stimuli import is_media, is_video
from vcc_jax.gaze.trackers.export import Export, is_one_of, numbers, words
from vcc_jax.gaze.trackers.roles import read_columns
from vcc_jax.gaze.trackers.rows import LONGEST_SAMPLE, Rows
from vcc_jax.gaze.tracks import Box, Recording, Size, Track, mean_of_eyes, runs
from vcc_jax.tables import Table, read_table

_PIXELS = "(dacspx|rcspx|px)?"
# Columns, or sensors in the first rows, that only a head-worn tracker has.
_OF_GLASSES = "(gyro(x|scope)|accelerometer|recordingmedianame|gazepoint3dx|mapped(fixation|gaze)).*"
_COLUMNS = {
    "time": ("recordingtimestamp.{0,2}", "computertimestamp.{0,2}", "eyetrackertimestamp.{0,2}"),
    "type": ("eyemovementtype",),
    "index": ("eyemovementtypeindex",),
    "duration": ("(gaze|eyemovement)eventduration.{0,2}",),
    "filter": ("recordingfixationfiltername",),
    "event": ("event",),
    "sensor": ("sensor",),
    "reader": ("participantname",),
    "recording": ("recordingname",),
    "media": ("presentedmedianame",),
    "stimulus": ("presentedstimulusname",),
    "left": (f"presentedmediapositionx{_PIXELS}",),
    "top": (f"presentedmediapositiony{_PIXELS}",),
    "width": (f"presentedmediawidth{_PIXELS}",),
    "height": (f"presentedmediaheight{_PIXELS}",),
    "screen_width": (f"recordingresolutionwidth{_PIXELS}",),
    "screen_height": (f"recordingresolutionheight{_PIXELS}",),
}

Names = dict[str, str | None]
Pairs = list[tuple[str, str]]


def is_tobii(export: Export) -> bool:
    own = "eyemovementtype|presented(media|stimulus)name|recording(name|timestamp.{0,2})|participantname"
    position = export.column(rf"(gaze|fixation)point(left|right)?x({_PIXELS}|mcsnorm|mcspx)")
    return bool(export.column(own) and position)


def read_tobii(export: Export) -> Recording:
    names = {role: export.column(*patterns) for role, patterns in _COLUMNS.items()}
    has_box = all(names[role] for role in Box._fields)
    fixation, fixation_units = _positions(export, has_box, ["fixationpoint"])
    gaze, gaze_units = _positions(export, has_box, ["gazepoint"], ["gazepointleft", "gazepointright"])
    if not fixation + gaze:
        raise UserError(f"{export.path} has neither Fixation point X and Y nor Gaze point X and Y.")
    table = export.table([name for pair in fixation + gaze for name in pair], *names.values())
    # Rows of events and of other sensors have no gaze, but repeat the fixation of the moment.
    table = table.take(
        (words(table, names["event"]) == "") & is_one_of(table, names["sensor"], "", "eye tracker")
    )

    movement = _movement_numbers(table, names, fixation)
    time, duration = _times(table, names, movement)
    x, y = _mean_position(table, fixation)
    is_fixation = is_one_of(table, names["type"], "fixation") if names["type"] else np.isfinite(x)
    media = words(table, names["media"])
    media = np.where(media != "", media, words(table, names["stimulus"]))
    reader, session = in_one_spelling(words(table, names["reader"])), words(table, names["recording"])
    layout = np.stack([numbers(table, names[r]) for r in (*Box._fields, "screen_width", "screen_height")], 1)
    was_raw = is_one_of(table, names["filter"], "raw", "raw gaze filter")
    is_lost = is_one_of(table, names["type"], "eyesnotfound")
    gaze_x, gaze_y = _mean_position(table, gaze)
    rows_in = np.bincount(movement)

    recording = Recording([])
    for whole in runs(reader, session):
        has_media = (media[whole] != "").any()
        lengths = duration[whole][is_fixation[whole]]
        is_filtered = bool(fixation) and len(lengths) > 0 and not was_raw[whole].any()
        is_filtered = is_filtered and not np.median(lengths) <= LONGEST_SAMPLE
        if not is_filtered:
            export.need(names["time"], "Recording timestamp")
        for part in runs(media[whole], *np.nan_to_num(layout[whole]).T):
            rows = np.arange(whole.start + part.start, whole.start + part.stop)
            name, box, screen = media[rows[0]], Box(*layout[rows[0], :4]), tuple(layout[rows[0], 4:])
            if not name and has_media:
                continue  # Calibration, or the time between stimuli.
            is_placed = np.isfinite(box).all() and min(box[2:]) > 0 and not is_video(name)
            if is_filtered:
                recording.lost += int(is_lost[rows].sum())
                rows = rows[is_fixation[rows]]
                _, first, count = np.unique(movement[rows], return_index=True, return_counts=True)
                rows = rows[first]
                # A fixation that outlasts its stimulus counts for the samples that it had there.
                share = duration[rows] * count / rows_in[movement[rows]]
                if fixation_units == IMAGE_FRACTIONS:  # These columns are empty off the image.
                    inside = np.isfinite(x[rows])
                    recording.outside += int((~inside).sum())
                    rows, share = rows[inside], share[inside]
                track = Track(time[rows], x[rows], y[rows], share, fixation_units)
            elif gaze:
                track = Track(time[rows], gaze_x[rows], gaze_y[rows], None, gaze_units)
            else:
                track = Track(time[rows], x[rows], y[rows], None, fixation_units)
            recording.tracks.append(
                replace(
                    track,
                    stimulus=name or None,
                    reader=reader[whole.start] or session[whole.start] or None,
                    screen=screen if np.min(screen) > 0 else None,
                    place=box if is_placed else None,
                )
            )
    return recording


def _positions(export: Export, has_box: bool, *choices: list[str]) -> tuple[Pairs, str]:
    """The columns in the frame nearest to the image. With its box, pixels are best: they go past its edge."""
    is_head_worn = export.column(_OF_GLASSES) and not export.column("presented(media|stimulus)name")
    fractions = ("mcsnorm", CAMERA_FRACTIONS if is_head_worn else IMAGE_FRACTIONS)
    pixels = (_PIXELS, CAMERA_PIXELS if is_head_worn else SCREEN_PIXELS)
    frames = [pixels, fractions] if has_box else [fractions, pixels]
    for suffix, units in [*frames, ("mcspx", CAMERA_PIXELS)]:
        for prefixes in choices:
            if pairs := [pair for prefix in prefixes if (pair := export.pair(f"{prefix}#{suffix}"))]:
                return pairs, units
    return [], SCREEN_PIXELS


def _mean_position(table: Table, pairs: Pairs) -> tuple[Series, Series]:
    columns = list(zip(*pairs, strict=True)) or [(None,), (None,)]
    x, y = (mean_of_eyes(np.array([numbers(table, name) for name in axis])) for axis in columns)
    return x, y


def _movement_numbers(table: Table, names: Names, fixation: Pairs) -> np.ndarray:
    """Numbers the eye movements, each of which repeats over its samples."""
    keys = [names[role] for role in ("reader", "recording", "type", "index")]
    if not names["index"]:
        keys += [names["duration"], *(name for pair in fixation for name in pair)]
    lengths = [run.stop - run.start for run in runs(*(word_keys(words(table, key)) for key in keys))]
    return np.repeat(np.arange(len(lengths)), lengths)


def _times(table: Table, names: Names, movement: np.ndarray) -> tuple[Series, Series]:
    """Each row's time and its movement's duration. Older versions do not say if time is in ms or in µs."""
    time, duration = numbers(table, names["time"]), numbers(table, names["duration"])
    first = np.flatnonzero(np.diff(movement, prepend=-1))
    duration = duration * (
        stated_seconds(names["duration"] or "") or (1e-6 if usual_value(duration[first]) > 1e4 else 1e-3)
    )
    if not names["time"]:
        if not names["duration"]:
            raise UserError(f"{table.path} has neither Recording timestamp nor Gaze event duration.")
        return time, duration
    with np.errstate(all="ignore"):
        per_second = np.diff(time[first]) / duration[first[:-1]]
    if np.isfinite(ratio := usual_value(per_second[np.isfinite(per_second)])):
        likely = 1e-6 if ratio > 3e4 else 1e-3
    else:
        likely = likely_seconds(sample_interval(time), 4e-4)
    time = time * (stated_seconds(names["time"]) or likely)
    if not names["duration"]:
        duration = (np.bincount(movement) * sample_interval(time))[movement]
    return time, duration


_FRAME = re.compile(r"[\[(](mcs ?)?(px|norm)[\])]", re.IGNORECASE)
_OF_SNAPSHOT = re.compile(r"([^\[]+)\[(.+)\]")
_PARTS = {
    "mappedfixation([xy])": r"fixation \1",
    "mappedgaze(?:data|point)([xy])": r"gaze \1",
    "mappedeyemovementtype": "event",
    "mappedeyemovement(?:type)?index": "fixation",
    "(?:snapshot)?(width|height)": r"\1",
}
_SHARED = {
    "time": "recordingtimestamp.{0,2}",
    "reader": "participantname",
    "trial": "recordingname",
    "sensor": "sensor",
    "mark": "event",
    "media": "presentedmedianame",
}


def is_tobii_glasses(export: Export) -> bool:
    return bool(export.column("mapped(fixation|gazedata|gazepoint)x.+"))


def read_tobii_glasses(export: Export) -> Recording:
    shared = {role: name for role, pattern in _SHARED.items() if (name := export.column(pattern))}
    clock = export.need(shared.get("time"), "Recording timestamp")
    table = read_table(
        export.path, [clock], optional=lambda name: name in shared.values() or bool(_part(name))
    )
    table = export.without_totals(table)
    is_gaze = is_one_of(table, shared.get("sensor"), "", "eye tracker")
    table = table.take(is_gaze & (words(table, shared.get("mark")) == ""))
    snapshots = _snapshots(table)
    shows_images = any(
        is_media(name) and not is_video(name) for name in set(words(table, shared.get("media")))
    )
    if not snapshots or (shows_images and not export.hints.format):
        return read_tobii(export)

    recording = Recording([])
    common: dict[str, str] = {role: shared[role] for role in ("time", "reader", "trial") if role in shared}
    for name, parts in snapshots.items():
        own: dict[str, str] = {role: parts[role] for role in ("x", "y", "event", "fixation") if role in parts}
        if not is_one_of(table, own.get("event"), "fixation").any():
            own.pop("event", None)
        units = SURFACE_FRACTIONS if _is_in_fractions(own["x"]) else SURFACE_PIXELS
        is_mapped = words(table, own["x"]) != ""
        # The rows in which gaze lies elsewhere stay out, so that they do not count as lost.
        seen = table.take(is_mapped | is_one_of(table, own.get("event"), "saccade"))
        rows = Rows(export, seen, Columns(seen, own | common, option=COMMAND_OPTION), units=units)
        size = _size(table, parts)
        recording.tracks += [replace(track, stimulus=name, screen=size) for _, track in rows.tracks()]
        recording.notes += rows.recording.notes
    return recording


def _part(column: str) -> tuple[str, str] | None:
    """The snapshot that a column belongs to, and what it holds."""
    if match := _OF_SNAPSHOT.fullmatch(_FRAME.sub("", column).strip()):
        for pattern, part in _PARTS.items():
            if known := re.fullmatch(pattern, bare_name(match[1])):
                return match[2], known.expand(part)
    return None


def _snapshots(table: Table) -> dict[str, dict[str, str]]:
    """The columns of each snapshot that has gaze. Its x and y are the fixations', or else the samples'."""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for column in sorted(table.header, key=_is_in_fractions):
        if part := _part(column):
            columns[part[0]].setdefault(part[1], column)
    snapshots = {}
    for name, parts in columns.items():
        for kind in ("gaze", "fixation"):
            if f"{kind} y" in parts and words(table, parts.get(f"{kind} x")).any():
                snapshots[name] = parts | {"x": parts[f"{kind} x"], "y": parts[f"{kind} y"]}
    return snapshots


def _is_in_fractions(column: str) -> bool:
    return any(scale.lower() == "norm" for _, scale in _FRAME.findall(column))


def _size(table: Table, parts: dict[str, str]) -> Size | None:
    width, height = (np.nanmax(numbers(table, parts.get(side)), initial=0) for side in ("width", "height"))
    return (float(width), float(height)) if min(width, height) > 0 else None


_POSITIONS = (
    "fixationpoint#mcspx|mappedfixationpoint#",
    "fixationpoint#(adcspx)?",
    "gazepoint#(adcspx)?",
    "gazepoint#mcspx|mappedgazedatapoint#",
)
_ROLES = (
    Role("time", ("recordingtimestamp", "timestamp")),
    Role("duration", ("gazeeventduration", "fixationduration|duration")),
    Role("end"),
    Role("id", ("medianame", "stimuliname")),
    Role("trial", ("recordingname",)),
)
_BOX = ("mediaposx(adcspx)?", "mediaposy(adcspx)?", "mediawidth", "mediaheight")


def is_tobii_studio(export: Export) -> bool:
    own = "gazeeventtype|.*adcspx|mappedfixationpointx|stimuliname|mediaposx"
    # Pro Lab has the same words, with spaces.
    is_joined = (export.column("(gaze|fixation)pointxmcspx") or "").startswith(("GazePoint", "FixationPoint"))
    is_marked = export.column(own) or is_joined
    return bool(is_marked and export.pair(*_POSITIONS, "gazepoint(left|right)#adcspx"))


def read_tobii_studio(export: Export) -> Recording:
    table, names = read_columns(export, _POSITIONS, _ROLES)
    on_media = bool(re.search("mcspx|mapped", bare_name(names.get("x") or "")))
    rows = Rows(export, table, names, time_unit="ms", units=SCREEN_PIXELS)
    boxes = _carried_on(np.stack([numbers(rows.table, export.column(name)) for name in _BOX], axis=1))
    resolutions = words(rows.table, export.column("recordingresolution"))

    tracks = []
    for row, track in rows.tracks(list(np.nan_to_num(boxes).T)):
        if on_media and track.duration is not None:  # These columns are empty off the media.
            rows.recording.outside += int(np.isnan(track.x).sum())
            track = track.take(~np.isnan(track.x))
        if not export.hints.units:
            track = _placed(track, Box(*boxes[row]), on_media)
        screen = _screen(resolutions[row] or " ".join(export.setting("Recording resolution")))
        reader = track.reader or " ".join(export.setting("Participant")) or None
        tracks.append(replace(track, screen=screen, reader=reader))
    # The export has each position in several frames, which are no alternatives worth a note.
    notes = [note for note in rows.recording.notes if not re.search("not used as the [xy]:", note)]
    return replace(rows.recording, tracks=tracks, notes=notes)


def _carried_on(boxes: Float[np.ndarray, "rows 4"]) -> Float[np.ndarray, "rows 4"]:
    """The boxes, carried on over the rows of key presses and clicks, which can leave them empty."""
    has_box = np.isfinite(boxes).any(axis=1)
    if not has_box.any():
        return boxes
    return boxes[np.maximum.accumulate(np.where(has_box, np.arange(len(boxes)), has_box.argmax()))]


def _placed(track: Track, box: Box, on_media: bool) -> Track:
    has_size, has_corner = box.width > 0 and box.height > 0, np.isfinite(box.left + box.top)
    name = track.stimulus or ""
    is_recording_of_screen = is_video(name) or bare_name(name).startswith("screenrec")
    if on_media and has_corner and (has_size or is_recording_of_screen):
        track, on_media = replace(track, x=track.x + box.left, y=track.y + box.top), False
    if is_recording_of_screen:
        return track
    if not on_media:
        return replace(track, place=box if has_size and has_corner else None)
    if has_size:
        return replace(track, x=track.x / box.width, y=track.y / box.height, units=IMAGE_FRACTIONS)
    return replace(track, units=IMAGE_PIXELS)


def _screen(resolution: str) -> Size | None:
    match = re.fullmatch(r"([1-9]\d{1,4}) *x *([1-9]\d{1,4})", resolution)
    return (float(match[1]), float(match[2])) if match else None

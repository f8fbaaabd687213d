"""Tobii Pro Lab's data export: a row a sample or event, with the columns that the user picked."""

from dataclasses import replace

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.gaze.spellings import stated_seconds
from vcc_jax.gaze.stimuli import is_video
from vcc_jax.gaze.trackers.export import Export, is_one_of, likely_seconds, numbers, reader_names, words
from vcc_jax.gaze.trackers.rows import LONGEST_SAMPLE
from vcc_jax.gaze.tracks import Box, Recording, Series, Track, mean_of_eyes, runs, sample_interval
from vcc_jax.gaze.typed_words import word_keys
from vcc_jax.gaze.units import CAMERA_FRACTIONS, CAMERA_PIXELS, IMAGE_FRACTIONS, SCREEN_PIXELS
from vcc_jax.tables import Table

OPTIONS: tuple[str, ...] = ()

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


def recognises(export: Export) -> bool:
    own = "eyemovementtype|presented(media|stimulus)name|recording(name|timestamp.{0,2})|participantname"
    position = export.column(rf"(gaze|fixation)point(left|right)?x({_PIXELS}|mcsnorm|mcspx)")
    return bool(export.column(own) and position)


def read(export: Export) -> Recording:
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
    reader, session = reader_names(table, names["reader"]), words(table, names["recording"])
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
    known = duration[first][duration[first] > 0]
    if len(known):
        likely = 1e-6 if np.median(known) > 1e4 else 1e-3
        duration = duration * (stated_seconds(str(names["duration"])) or likely)
    if not names["time"]:
        if not names["duration"]:
            raise UserError(f"{table.path} has neither Recording timestamp nor Gaze event duration.")
        return time, duration
    with np.errstate(all="ignore"):
        per_second = np.diff(time[first]) / duration[first[:-1]]
    per_second = per_second[np.isfinite(per_second) & (per_second > 0)]
    if len(per_second):
        likely = 1e-6 if np.median(per_second) > 3e4 else 1e-3
    else:
        likely = likely_seconds(sample_interval(time), 4e-4)
    time = time * (stated_seconds(names["time"]) or likely)
    if not names["duration"]:
        duration = (np.bincount(movement) * sample_interval(time))[movement]
    return time, duration

"""Tobii Studio's exports, of versions 2 and 3. Positions are pixels of the screen or of the shown media."""

import re
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from vcc_jax.column_roles import Role, bare_name
from vcc_jax.gaze.stimuli import is_video
from vcc_jax.gaze.trackers.export import Export, numbers, words
from vcc_jax.gaze.trackers.roles import read_columns
from vcc_jax.gaze.trackers.rows import Rows
from vcc_jax.gaze.tracks import Box, Recording, Size, Track
from vcc_jax.gaze.units import IMAGE_FRACTIONS, IMAGE_PIXELS, SCREEN_PIXELS

OPTIONS = ("columns", "units", "origin", "time_unit")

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


def recognises(export: Export) -> bool:
    own = "gazeeventtype|.*adcspx|mappedfixationpointx|stimuliname|mediaposx"
    # Pro Lab has the same words, with spaces.
    is_joined = (export.column("(gaze|fixation)pointxmcspx") or "").startswith(("GazePoint", "FixationPoint"))
    is_marked = export.column(own) or is_joined
    return bool(is_marked and export.pair(*_POSITIONS, "gazepoint(left|right)#adcspx"))


def read(export: Export) -> Recording:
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
    """The rows of key presses and clicks can leave the media's columns empty."""
    has_box = np.isfinite(boxes).any(axis=1)
    if not has_box.any():
        return boxes
    return boxes[np.maximum.accumulate(np.where(has_box, np.arange(len(boxes)), has_box.argmax()))]


def _placed(track: Track, box: Box, on_media: bool) -> Track:
    has_size, has_corner = box.width > 0 and box.height > 0, np.isfinite(box.left + box.top)
    is_recording_of_screen = is_video(track.stimulus or "") or bare_name(track.stimulus or "").startswith(
        "screenrec"
    )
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

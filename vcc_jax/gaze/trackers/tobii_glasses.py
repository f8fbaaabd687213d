"""Tobii Pro Lab's export of gaze that was mapped to snapshots, each of which has columns of its own."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from vcc_jax.column_roles import COMMAND_OPTION, Columns, bare_name
from vcc_jax.gaze.stimuli import is_media, is_video
from vcc_jax.gaze.trackers import tobii
from vcc_jax.gaze.trackers.export import Export, is_one_of, numbers, words
from vcc_jax.gaze.trackers.rows import Rows
from vcc_jax.gaze.tracks import Recording, Size
from vcc_jax.gaze.units import SURFACE_FRACTIONS, SURFACE_PIXELS
from vcc_jax.tables import Table, read_table

OPTIONS: tuple[str, ...] = ()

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


def recognises(export: Export) -> bool:
    return bool(export.column("mapped(fixation|gazedata|gazepoint)x.+"))


def read(export: Export) -> Recording:
    shared = {role: name for role, pattern in _SHARED.items() if (name := export.column(pattern))}
    clock = export.need(shared.get("time"), "Recording timestamp")
    table = read_table(
        export.path, [clock], optional=lambda name: name in shared.values() or bool(_part(name))
    )
    table = export.without_totals(table)
    is_gaze = is_one_of(table, shared.get("sensor"), "", "eye tracker") & (
        words(table, shared.get("mark")) == ""
    )
    table = table.take(is_gaze)
    snapshots = _snapshots(table)
    shows_images = any(
        is_media(name) and not is_video(name) for name in set(words(table, shared.get("media")))
    )
    if not snapshots or (shows_images and not export.hints.format):
        return tobii.read(export)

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
        recording.notes = list(dict.fromkeys(recording.notes + rows.recording.notes))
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

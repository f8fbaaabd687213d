"""Any table of samples, fixations or cursor events. Columns are found by common names, or mapped by the user."""

import re
from dataclasses import replace

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.gaze.spellings import CURSOR, FIXATION, GAZE, UNITS
from vcc_jax.gaze.trackers.export import Export, words
from vcc_jax.gaze.trackers.roles import EYES, has_eye, read_columns
from vcc_jax.gaze.trackers.rows import Rows
from vcc_jax.gaze.tracks import Track


def is_table(export: Export) -> bool:
    has_position = export.pair(GAZE, FIXATION, CURSOR) or any(has_eye(export, eye) for eye in EYES)
    return bool(export.hints.columns or has_position)


def read_any_table(export: Export, is_mouse: bool = False) -> list[Track]:
    names = read_columns(export, (CURSOR, GAZE, FIXATION) if is_mouse else (GAZE, FIXATION, CURSOR))
    # The tables of `vcc gaze` itself state their units.
    is_own = len(names.table) > 0 and np.isin(np.strings.lower(words(names.table, "units")), UNITS).all()
    rows = Rows(export, names, time_unit="s" if is_own else "", is_mouse=is_mouse)
    export.summary.notes += rows.notes
    cursor = export.pair(CURSOR)
    if cursor and not is_mouse and cursor[0] not in names.filled.values():
        export.summary.notes.append(
            f"The gaze is read, and not the cursor in {cursor[0]!r}. For that, add --format mouse."
        )
    has_units = is_own and not export.hints.units
    if has_units and export.hints.origin not in (None, "top-left"):
        raise UserError(f"{export.path} states its units and counts from the top left. Leave out --origin.")
    stated = np.strings.lower(words(rows.table, "units" if has_units else None))
    tracks = [replace(track, units=stated[row] or track.units) for row, track in rows.tracks([stated])]
    if export.hints.format != "table":
        _check_regular(export, [track for track in tracks if track.duration is None and not track.is_mouse])
    return tracks


def _check_regular(export: Export, samples: list[Track]) -> None:
    """Refuses samples that are mostly gaps, since a gap is lost gaze to an eye tracker but a rest to a mouse."""
    steps = np.concatenate([[], *(np.diff(track.time) for track in samples)])
    steps = steps[steps > 0]
    if len(steps) and steps[steps > 5 * np.median(steps)].sum() > steps.sum() / 2:
        raise UserError(
            f"{export.path}: most of the time lies in gaps between rows. Add --format mouse if a cursor "
            "rested then, or --format table if gaze was not recorded."
        )


_CURSOR = "mouse|cursor|pointer"


def is_mouse(export: Export) -> bool:
    x = export.hints.columns.get("x")
    if not x:
        position = export.pair(GAZE, FIXATION, CURSOR)
        if not position or any(has_eye(export, eye) for eye in EYES):
            return False
        x = position[0]
    if re.search("gaze|eye|fix", x, re.IGNORECASE):
        return False
    in_file_name = re.search(_CURSOR, export.path.stem, re.IGNORECASE)
    in_column_name = re.search(f"{_CURSOR}|client|page", x, re.IGNORECASE)
    return bool(in_file_name or in_column_name or export.column("buttons?|(mouse|pointer)?moved?"))


def read_mouse(export: Export) -> list[Track]:
    is_guess = not export.hints.format and "x" not in export.hints.columns
    if is_guess and (gaze := export.pair(".*(gaze|eye|pog).*#.*", "#.*(gaze|eye|pog).*")):
        raise UserError(
            f"{export.path} has a cursor's columns, but also {gaze[0]!r}. For the gaze, name its columns "
            "with --column x=NAME --column y=NAME; for the cursor, add --format mouse."
        )
    return read_any_table(export, is_mouse=True)

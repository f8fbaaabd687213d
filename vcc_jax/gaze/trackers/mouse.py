"""Cursor logs. They have no standard; what marks them is that a resting cursor writes no rows."""

import re

from vcc_jax.errors import UserError
from vcc_jax.gaze import spellings
from vcc_jax.gaze.trackers import table
from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.trackers.roles import EYES, has_eye
from vcc_jax.gaze.tracks import Recording

OPTIONS = ("columns", "units", "origin", "time_unit")
_CURSOR = "mouse|cursor|pointer"


def recognises(export: Export) -> bool:
    x = export.hints.columns.get("x")
    if not x:
        position = export.pair(spellings.GAZE, spellings.FIXATION, spellings.CURSOR)
        if not position or any(has_eye(export, eye) for eye in EYES):
            return False
        x = position[0]
    if re.search("gaze|eye|fix", x, re.IGNORECASE):
        return False
    in_file_name = re.search(_CURSOR, export.path.stem, re.IGNORECASE)
    in_column_name = re.search(f"{_CURSOR}|client|page", x, re.IGNORECASE)
    return bool(in_file_name or in_column_name or export.column("buttons?|(mouse|pointer)?moved?"))


def read(export: Export) -> Recording:
    is_guess = not export.hints.format and "x" not in export.hints.columns
    if is_guess and (gaze := export.pair(".*(gaze|eye|pog).*#.*", "#.*(gaze|eye|pog).*")):
        raise UserError(
            f"{export.path} has a cursor's columns, but also {gaze[0]!r}. For the gaze, name its columns "
            "with --column x=NAME --column y=NAME; for the cursor, add --format mouse."
        )
    return table.read(export, is_mouse=True)

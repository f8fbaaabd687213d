"""Cursor logs. They have no standard; what marks them is that a resting cursor writes no rows."""

import re

from vcc_jax.gaze.trackers import table
from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.tracks import Recording

_CURSOR = "mouse|cursor|pointer"


def recognises(export: Export) -> bool:
    if not table.recognises(export):
        return False
    x = table.position_columns(export)[0]
    if re.search("gaze|eye|fix", x, re.IGNORECASE):
        return False
    in_file_name = re.search(_CURSOR, export.path.stem, re.IGNORECASE)
    in_column_name = re.search(f"{_CURSOR}|client|page", x, re.IGNORECASE)
    return bool(in_file_name or in_column_name or export.column("buttons?|(mouse|pointer)?moved?"))


def read(export: Export) -> Recording:
    return table.read(export, is_mouse=True)

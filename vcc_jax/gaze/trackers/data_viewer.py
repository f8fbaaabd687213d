"""The fixation and sample reports of EyeLink's Data Viewer, in milliseconds and screen pixels."""

from dataclasses import replace

from vcc_jax.column_roles import Role
from vcc_jax.errors import UserError
from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.trackers.roles import read_columns
from vcc_jax.gaze.trackers.rows import Rows
from vcc_jax.gaze.tracks import Recording
from vcc_jax.gaze.units import SCREEN_PIXELS

OPTIONS = ("columns", "units", "origin", "time_unit", "eye")

_POSITIONS = ("currentfix#", "averagegaze#")
# Reports also describe the trial and the neighbouring events, in columns with similar names.
_ROLES = (
    Role("time", ("currentfixstart", "timestamp")),
    Role("duration", ("currentfixduration",)),
    Role("end", ("currentfixend",)),
    Role("reader", ("recordingsessionlabel", "datafile")),
    Role("trial", ("trialindex", "triallabel")),
    Role("eye", ("eyeused",)),
    Role("fixation", ("currentfixindex",)),
)


def recognises(export: Export) -> bool:
    is_unedited = export.column("recordingsessionlabel") and not export.pair("(gaze|fix)?#")
    return bool(is_unedited or export.column("currentfixx|currentsac(start|end)x"))


def read(export: Export) -> Recording:
    if not (export.pair(*_POSITIONS, "(left|right)gaze#") or "x" in export.hints.columns):
        raise UserError(
            f"{export.path} is a Data Viewer report without positions of gaze. Export a fixation report "
            "with CURRENT_FIX_X, CURRENT_FIX_Y and CURRENT_FIX_DURATION, or a sample report."
        )
    # The eyes' own columns come before their average, which can be empty if only one was tracked.
    positions = _POSITIONS[:1] if export.pair("(left|right)gaze#") else _POSITIONS
    table, names = read_columns(export, positions, _ROLES)
    rows = Rows(export, table, names, time_unit="ms", units=SCREEN_PIXELS)
    trial = rows.text("trial")
    has_trials = len(set(trial.tolist())) > 1
    tracks = [
        replace(
            track, stimulus=track.stimulus or (f"{export.name} trial {trial[row]}" if has_trials else None)
        )
        for row, track in rows.tracks()
    ]
    return replace(rows.recording, tracks=tracks)

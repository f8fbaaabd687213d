"""Recognises an export by its content."""

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.trackers import (
    eyelink,
    gazepoint,
    mouse,
    pupil_cloud,
    pupil_core,
    smi_events,
    smi_samples,
    table,
    tobii,
)
from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.tracks import Recording

# Each module has `recognises(export)` and `read(export)`. The loosest come last.
FORMATS = {
    "tobii": tobii,
    "gazepoint": gazepoint,
    "smi-events": smi_events,
    "smi-samples": smi_samples,
    "pupil-core": pupil_core,
    "pupil-cloud": pupil_cloud,
    "eyelink": eyelink,
    "mouse": mouse,
    "table": table,
}
_MAPPED = ("mouse", "table")


def read_export(export: Export) -> tuple[str, Recording]:
    """The format's name, and the file's content."""
    hints = export.hints
    candidates = _MAPPED if hints.columns else FORMATS
    name = hints.format or next((name for name in candidates if FORMATS[name].recognises(export)), None)
    if name is None:
        first = next((line for line in export.head if line.strip()), "")
        raise UserError(
            f"{export.path} is no known export (Tobii Pro Lab, Gazepoint, EyeLink ASC, SMI, Pupil Labs) "
            f"and has no columns x and y. It begins {first[:100]!r}. Name its columns, as in "
            "--column x=GazeX --column y=GazeY --column time=Timestamp."
        )
    module = choose(FORMATS, name, "format")
    describes_table = hints.columns or hints.units or hints.time_unit or hints.origin != "top-left"
    if describes_table and name not in _MAPPED:
        raise UserError(
            f"{export.path} is read as {name}, which has its own columns and units. --column, --units, "
            "--origin and --time-unit describe other tables: leave them out, or add --format table."
        )
    return name, module.read(export)

"""Recognises an export by its content."""

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.trackers import (
    bids,
    data_viewer,
    eyelink,
    gazepoint,
    mouse,
    pupil_cloud,
    pupil_core,
    smi_events,
    smi_samples,
    table,
    tobii,
    tobii_glasses,
    tobii_studio,
)
from vcc_jax.gaze.trackers.export import Export, Hints
from vcc_jax.gaze.tracks import Recording

# Each module has `recognises(export)`, `read(export)` and the `OPTIONS` that it honours. The loosest come last.
FORMATS = {
    "bids": bids,
    "tobii-glasses": tobii_glasses,
    "tobii-studio": tobii_studio,
    "tobii": tobii,
    "gazepoint": gazepoint,
    "smi-events": smi_events,
    "smi-samples": smi_samples,
    "pupil-core": pupil_core,
    "pupil-cloud": pupil_cloud,
    "eyelink": eyelink,
    "data-viewer": data_viewer,
    "mouse": mouse,
    "table": table,
}
# The fields of `Hints` that not every format can honour, as the command spells them.
_FLAGS = {
    "columns": "--column",
    "units": "--units",
    "origin": "--origin",
    "time_unit": "--time-unit",
    "eye": "--eye",
    "stimulus_message": "--stimulus-message",
}


def read_export(export: Export) -> tuple[str, Recording]:
    """The format's name, and the file's content."""
    name = export.hints.format or _recognise(export)
    module = choose(FORMATS, name, "format")
    if export.path.suffix.lower() == ".gz" and module is not bids:
        raise UserError(f"{export.path} is packed with gzip, and is no BIDS recording. Unpack it.")
    if refused := [option for option in _given(export.hints) if option not in module.OPTIONS]:
        other_way = ", or add --format table" if set(refused) <= set(table.OPTIONS) else ""
        raise UserError(
            f"{export.path} is read as {name}, which cannot honour "
            f"{' or '.join(_FLAGS[option] for option in refused)}. Leave that out{other_way}."
        )
    recording = module.read(export)
    if export.hints.stimulus_message and not (export.has_found_message or recording.is_spare):
        raise UserError(
            f"{export.path} has no message that --stimulus-message {export.hints.stimulus_message.pattern!r} fits."
        )
    recording.notes = list(dict.fromkeys(export.notes + recording.notes))
    return name, recording


def _given(hints: Hints) -> list[str]:
    """Every format counts from the top left, unless it says otherwise itself."""
    return [option for option in _FLAGS if getattr(hints, option) and getattr(hints, option) != "top-left"]


def _recognise(export: Export) -> str:
    """With --column, a vendor's export is read as any table if its own reader has no choice of columns."""
    for name, module in FORMATS.items():
        if ("columns" in module.OPTIONS or not export.hints.columns) and module.recognises(export):
            return name
    first = next((line for line in export.head if line.strip()), "")
    raise UserError(
        f"{export.path} is no known export (Tobii, Gazepoint, EyeLink, SMI, Pupil Labs, BIDS) and has no "
        f"columns x and y. It begins {first[:100]!r}. Name its columns, as in --column x=GazeX "
        "--column y=GazeY, with --column time=NAME for samples or --column duration=NAME for fixations."
    )

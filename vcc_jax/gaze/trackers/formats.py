"""Recognises an export by its content."""

from collections.abc import Callable
from typing import NamedTuple

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.trackers import bids, eyelink, gazepoint, pupil, smi, table, tobii
from vcc_jax.gaze.trackers.export import Export, Hints
from vcc_jax.gaze.tracks import Recording


class Format(NamedTuple):
    recognises: Callable[[Export], bool]
    read: Callable[[Export], Recording]
    options: tuple[str, ...]  # The fields of `Hints` that it honours.


# The loosest formats come last.
FORMATS = {
    "bids": Format(bids.is_bids, bids.read_bids, bids.BIDS_OPTIONS),
    "tobii-glasses": Format(tobii.is_tobii_glasses, tobii.read_tobii_glasses, tobii.TOBII_GLASSES_OPTIONS),
    "tobii-studio": Format(tobii.is_tobii_studio, tobii.read_tobii_studio, tobii.TOBII_STUDIO_OPTIONS),
    "tobii": Format(tobii.is_tobii, tobii.read_tobii, tobii.TOBII_OPTIONS),
    "gazepoint": Format(gazepoint.is_gazepoint, gazepoint.read_gazepoint, gazepoint.GAZEPOINT_OPTIONS),
    "smi-events": Format(smi.is_smi_events, smi.read_smi_events, smi.SMI_EVENTS_OPTIONS),
    "smi-samples": Format(smi.is_smi_samples, smi.read_smi_samples, smi.SMI_SAMPLES_OPTIONS),
    "pupil-core": Format(pupil.is_pupil_core, pupil.read_pupil_core, pupil.PUPIL_CORE_OPTIONS),
    "pupil-cloud": Format(pupil.is_pupil_cloud, pupil.read_pupil_cloud, pupil.PUPIL_CLOUD_OPTIONS),
    "eyelink": Format(eyelink.is_eyelink, eyelink.read_eyelink, eyelink.EYELINK_OPTIONS),
    "data-viewer": Format(eyelink.is_data_viewer, eyelink.read_data_viewer, eyelink.DATA_VIEWER_OPTIONS),
    "mouse": Format(table.is_mouse, table.read_mouse, table.MOUSE_OPTIONS),
    "table": Format(table.is_table, table.read_any_table, table.TABLE_OPTIONS),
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
    reader = choose(FORMATS, name, "format")
    if export.path.suffix.lower() == ".gz" and name != "bids":
        raise UserError(f"{export.path} is packed with gzip, and is no BIDS recording. Unpack it.")
    if refused := [option for option in _given(export.hints) if option not in reader.options]:
        other_way = ", or add --format table" if set(refused) <= set(table.TABLE_OPTIONS) else ""
        raise UserError(
            f"{export.path} is read as {name}, which cannot honour "
            f"{' or '.join(_FLAGS[option] for option in refused)}. Leave that out{other_way}."
        )
    recording = reader.read(export)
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
    for name, reader in FORMATS.items():
        if ("columns" in reader.options or not export.hints.columns) and reader.recognises(export):
            return name
    first = next((line for line in export.head if line.strip()), "")
    raise UserError(
        f"{export.path} is no known export (Tobii, Gazepoint, EyeLink, SMI, Pupil Labs, BIDS) and has no "
        f"columns x and y. It begins {first[:100]!r}. Name its columns, as in --column x=GazeX "
        "--column y=GazeY, with --column time=NAME for samples or --column duration=NAME for fixations."
    )

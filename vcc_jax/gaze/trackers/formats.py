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
    options: tuple[str, ...] = ()  # The fields of `Hints` that it honours.


_OF_TABLES = ("columns", "units", "origin", "time_unit")
# The loosest formats come last.
FORMATS = {
    "bids": Format(bids.is_bids, bids.read_bids, ("columns", "units", "origin", "eye", "stimulus_message")),
    "tobii-glasses": Format(tobii.is_tobii_glasses, tobii.read_tobii_glasses),
    "tobii-studio": Format(tobii.is_tobii_studio, tobii.read_tobii_studio, _OF_TABLES),
    "tobii": Format(tobii.is_tobii, tobii.read_tobii),
    "gazepoint": Format(gazepoint.is_gazepoint, gazepoint.read_gazepoint, ("stimulus_message",)),
    "smi-events": Format(smi.is_smi_events, smi.read_smi_events, ("eye", "stimulus_message")),
    "smi-samples": Format(smi.is_smi_samples, smi.read_smi_samples, ("eye", "stimulus_message")),
    "pupil-core": Format(pupil.is_pupil_core, pupil.read_pupil_core),
    "pupil-cloud": Format(pupil.is_pupil_cloud, pupil.read_pupil_cloud),
    "eyelink": Format(eyelink.is_eyelink, eyelink.read_eyelink, ("eye", "stimulus_message")),
    "data-viewer": Format(eyelink.is_data_viewer, eyelink.read_data_viewer, (*_OF_TABLES, "eye")),
    "mouse": Format(table.is_mouse, table.read_mouse, _OF_TABLES),
    "table": Format(table.is_table, table.read_any_table, (*_OF_TABLES, "eye")),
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
        other_way = ", or add --format table" if set(refused) <= set(FORMATS["table"].options) else ""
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
    """The options that the user gave. The origin top-left is every format's default, and so is none."""
    return [option for option in _FLAGS if getattr(hints, option) and getattr(hints, option) != "top-left"]


def _recognise(export: Export) -> str:
    """The export's format. With --column, it is read as any table if its vendor's reader has no choice of columns."""
    for name, reader in FORMATS.items():
        if ("columns" in reader.options or not export.hints.columns) and reader.recognises(export):
            return name
    first = next((line for line in export.head if line.strip()), "")
    raise UserError(
        f"{export.path} is no known export (Tobii, Gazepoint, EyeLink, SMI, Pupil Labs, BIDS) and has no "
        f"columns x and y. It begins {first[:100]!r}. Name its columns, as in --column x=GazeX "
        "--column y=GazeY, with --column time=NAME for samples or --column duration=NAME for fixations."
    )

"""Finds the fixations that lie beside a label table or class folders."""

from pathlib import Path

from vcc_jax import tables
from vcc_jax.cases.case import Problems
from vcc_jax.cases.layouts import mimic
from vcc_jax.cases.layouts.label_roles import chosen_columns
from vcc_jax.cases.layouts.listing import Listing, find_file, refuse_columns, words
from vcc_jax.column_roles import UnmetChoiceError
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.fixations import read_fixations
from vcc_jax.imaging.reading import image_id

_NAMES = [f"{place}fixations{suffix}" for place in ("", "gaze/") for suffix in tables.SUFFIXES]
_BESIDE_GAZEGNN = ("mimic_part_jpg/gaze/fixations.csv", "../gaze/fixations.csv")


def attach_gaze_file(listing: Listing, folder: Path, settings: DataConfig, problems: Problems) -> None:
    columns = chosen_columns(settings)[1]
    path = find_file(folder, *_NAMES)
    if path is None and "mimic_part_jpg" in (
        folder.resolve().name,
        *(child.name for child in folder.iterdir()),
    ):
        path = find_file(folder, *_BESIDE_GAZEGNN)
    try:
        if path is None:
            refuse_columns(columns, f"{folder} has no fixations.csv")
            _report_unread(listing, folder, problems)
        elif mimic.is_gaze(path):
            refuse_columns(columns, "the columns of EGD-CXR are fixed")
            listing.fixations = mimic.read_gaze(path, [image_id(entry.image) for entry in listing.entries])
            listing.class_order, listing.has_fixed_units = mimic.EGD_CXR_CLASSES, True
        else:
            listing.fixations = read_fixations(path, settings.gaze_units, columns=columns)
    except UnmetChoiceError:
        raise
    except UserError as error:  # The images can still be checked.
        problems.errors.append(str(error))


def holds_gaze(path: Path) -> bool:
    """By its name."""
    return bool({"fixation", "fixations", "gaze"} & set(words(path.stem)))


def _report_unread(listing: Listing, folder: Path, problems: Problems) -> None:
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in tables.SUFFIXES)
    if unread := [path.name for path in files if holds_gaze(path) and path != listing.source]:
        problems.warnings.append(
            f"Gaze is read only from fixations.csv, not from {some(unread, 3)}. "
            "Rename a table of fixations, or convert a tracker's export with `vcc gaze`."
        )

"""Recognises a folder's layout by the files in it."""

from pathlib import Path

from vcc_jax.cases.layouts import egd_cxr, plain, reflacx, siim, vcc_authors
from vcc_jax.cases.layouts.listing import Listing, find_file
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some

_LABEL_FILES = (
    "labels.csv",
    "master_sheet.csv",
    "siim.csv",
    "train-rle.csv",
    "mimic_part.csv",
    "MouseData.csv",
)


def read_listing(data: Path, settings: DataConfig, problems: Problems) -> Listing:
    """`data` is a folder, or a labels table under any name."""
    if not data.exists():
        raise UserError(f"{data}: no such data folder.")
    listing = _read(data, settings, problems)
    if listing is None:
        raise UserError(
            f"{data} has no labels.csv (with the columns image and label), no folder per class, "
            "and none of the files of SIIM-ACR, EGD-CXR or REFLACX."
        )
    if not listing.entries:
        raise UserError(f"{listing.source} lists no cases.")
    return listing


def _read(data: Path, settings: DataConfig, problems: Problems) -> Listing | None:
    labels = data if data.is_file() else find_file(data, "labels.csv", "labels.tsv")
    if labels:
        return plain.read_labels_file(labels, settings, problems)
    if sheet := find_file(data, "master_sheet.csv"):
        return egd_cxr.read(sheet, problems)
    for pattern in ("main_data/metadata_phase_*.csv", "metadata_phase_*.csv"):
        if sheets := sorted(data.glob(pattern)):
            return reflacx.read(data, sheets, problems)
    if vcc_authors.image_folders(data):
        return vcc_authors.read(data, problems)
    if find_file(data, siim.GAZE_FILE, "train-rle.csv"):
        return siim.read(data, settings, problems)
    # Data sets side by side would otherwise pass for classes.
    children = (child for child in sorted(data.iterdir()) if child.is_dir())
    if inner := [str(child) for child in children if find_file(child, *_LABEL_FILES)]:
        raise UserError(f"{data} is not a data folder itself. Give one of: {some(inner)}.")
    return plain.read_class_folders(data, settings, problems)

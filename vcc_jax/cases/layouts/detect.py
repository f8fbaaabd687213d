"""Recognises a folder's layout by the files in it."""

from dataclasses import replace
from pathlib import Path

from vcc_jax import tables
from vcc_jax.cases.layouts import (
    class_folders,
    egd_cxr,
    label_table,
    other_tables,
    public_tables,
    reflacx,
    siim,
    vcc_authors,
)
from vcc_jax.cases.layouts.label_roles import chosen_columns
from vcc_jax.cases.layouts.listing import Listing, find_file, refuse_columns
from vcc_jax.cases.problems import Problems
from vcc_jax.column_roles import UnmetChoiceError
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some

LABEL_TABLES = tuple(f"labels{suffix}" for suffix in tables.SUFFIXES)
_LABEL_FILES = (
    *LABEL_TABLES,
    *siim.MASK_FILES,
    "master_sheet.csv",
    "siim.csv",
    "mimic_part.csv",
    "MouseData.csv",
)


def read_listing(data: Path, settings: DataConfig, problems: Problems, for_training: bool = True) -> Listing:
    """`data` is a folder, or a labels table under any name.

    For training, a key that the layout cannot honour is refused. A trained run's keys describe its own data,
    so other data is read without those that do not fit it.
    """
    if not data.exists():
        raise UserError(f"{data}: no such data folder.")
    found = Problems()
    try:
        listing = _read(data, settings, found)
    except UnmetChoiceError as error:
        if for_training or error.role not in settings.columns:
            raise
        problems.warnings.append(f"{data} is read without data.columns.{error.role}, which does not fit it.")
        others = {role: column for role, column in settings.columns.items() if role != error.role}
        return read_listing(data, replace(settings, columns=others), problems, for_training)
    except UserError:
        problems.add(found)
        raise
    problems.add(found)
    if not listing.entries:
        raise UserError(f"{listing.source} lists no cases.")
    if for_training and settings.extra_cases and listing.layout != siim.LAYOUT:
        raise UserError(f"data.extra_cases is for the published split of {siim.LAYOUT}, which {data} is not.")
    if for_training and settings.gaze_units != "auto" and listing.has_fixed_units:
        raise UserError(f"data.gaze_units cannot be used: the unit of the gaze of {listing.layout} is fixed.")
    return listing


def _read(data: Path, settings: DataConfig, problems: Problems) -> Listing:
    if data.is_file():
        return label_table.read(data.parent, [data], settings, problems)
    if labels := find_file(data, *LABEL_TABLES):
        others = {path.name for name in LABEL_TABLES if (path := find_file(data, name))} - {labels.name}
        if others:
            problems.warnings.append(f"{labels.name} is read, and {some(sorted(others))} beside it is not.")
        return label_table.read(data, [labels], settings, problems)
    if listing := _read_gaze_set(data, settings, problems):
        refuse_columns(settings.columns, f"the columns of {listing.layout} are fixed")
        listing.has_fixed_units = True
        return listing
    if paths := public_tables.find_tables(data):
        return label_table.read(data, paths, settings, problems)
    # Data sets side by side would otherwise pass for classes.
    children = (child for child in sorted(data.iterdir()) if child.is_dir())
    if inner := [str(child) for child in children if _is_data_folder(child)]:
        raise UserError(f"{data} is not a data folder itself. Give one of: {some(inner)}.")
    return _read_unnamed(data, settings, problems)


def _is_data_folder(folder: Path) -> bool:
    return bool(find_file(folder, *_LABEL_FILES) or public_tables.find_tables(folder))


def _read_gaze_set(data: Path, settings: DataConfig, problems: Problems) -> Listing | None:
    if sheet := find_file(data, "master_sheet.csv"):
        return egd_cxr.read(sheet, problems)
    for pattern in ("main_data/metadata_phase_*.csv", "metadata_phase_*.csv"):
        if sheets := sorted(data.glob(pattern)):
            return reflacx.read(data, sheets, problems)
    if vcc_authors.image_folders(data):
        return vcc_authors.read(data, problems)
    if siim.is_in(data):
        return siim.read(data, settings, problems)
    return None


def _read_unnamed(data: Path, settings: DataConfig, problems: Problems) -> Listing:
    """A table that the settings single out, or else a folder per class."""
    found = other_tables.read_tables(data, settings)
    if named := other_tables.named_by_keys(found, settings):
        if len(named) > 1:
            raise UserError(f"Several tables in {data} have the named columns. {other_tables.advice(named)}")
        return label_table.read(data, [named[0].path], settings, problems)
    try:
        listing = class_folders.read(data, settings, problems)
        if listing is None:
            raise UserError(
                f"{data} has no labels.csv (with the columns image and label), no folder per class, "
                "and none of the files of a known public set."
            )
    except UserError as error:
        if isinstance(error, UnmetChoiceError) or not found:
            raise
        raise UserError(
            f"{data} has no labels.csv and no folder per class. {other_tables.advice(found)}"
        ) from error
    other_tables.compare_with_folders(listing, found, settings, problems)
    taken = {"patient"} if any("patient" in entry.columns for entry in listing.entries) else set()
    chosen = chosen_columns(settings)[0]
    unmet = {
        role: column for role, column in chosen.items() if role not in taken and column.lower() != "none"
    }
    refuse_columns(unmet, f"{data} has a folder per class, and no table with that column")
    return listing

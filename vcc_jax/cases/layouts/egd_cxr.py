"""EGD-CXR (PhysioNet egd-cxr 1.0.0), with its images from MIMIC-CXR anywhere below the folder."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from vcc_jax.cases.layouts.listing import (
    SPLIT_NAMES,
    Entry,
    Listing,
    find_file,
    images_by_id,
    read_split,
    report_absent,
)
from vcc_jax.cases.problems import Problems
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.fixations import Fixations, FixationTable, group_rows
from vcc_jax.imaging.reading import image_id, is_dicom
from vcc_jax.tables import has_columns, read_table

CLASSES = ("Normal", "CHF", "Pneumonia")
_SCREEN_WIDTH, _SCREEN_HEIGHT = 1920, 1080
_GAZE_COLUMNS = ("dicom_id", "x_original", "y_original", "fpogd")
_PADS = ("image_left_pad", "image_right_pad", "image_top_pad", "image_bottom_pad")


def is_gaze(path: Path) -> bool:
    return has_columns(path, _GAZE_COLUMNS)


def _completed(names: Collection[str], ids: Collection[str]) -> dict[str, str]:
    """The published file cuts some ids short. Each stands for the only id that starts with it."""
    whole = {}
    for name in set(names) - set(ids):
        fitting = [other for other in ids if other.startswith(name)]
        if name and len(fitting) == 1:
            whole[name] = fitting[0]
    return whole


def read_gaze(
    path: Path, ids: Collection[str], pads: Mapping[str, np.ndarray] | None = None
) -> FixationTable:
    """Pixels of the full-size image or, for the ids in `pads`, fractions worked out from the screen."""
    pads = pads or {}
    screen = ("fpogx", "fpogy") if pads else ()
    table = read_table(path, (*_GAZE_COLUMNS, *screen), optional=("fpogv",))
    if "fpogv" in table:
        table = table.take(table.numbers("fpogv", missing=0) != 0)
    columns = {name: table.numbers(name, missing=np.nan) for name in ("x_original", "y_original", *screen)}
    seconds = table.numbers("fpogd", missing=0)
    names, notes = table.text("dicom_id"), list(table.notes)
    if whole := _completed(names, set(ids)):
        notes.append(f"{path.name}: ids that are cut short are matched by their start ({len(whole):,}).")
    by_id = {}
    for name, rows in group_rows(np.array([whole.get(name, name) for name in names], object)).items():
        x, y = columns["x_original"][rows], columns["y_original"][rows]
        if name in pads:
            left, right, top, bottom = pads[name]
            x = (columns["fpogx"][rows] * _SCREEN_WIDTH - left) / (_SCREEN_WIDTH - left - right)
            y = (columns["fpogy"][rows] * _SCREEN_HEIGHT - top) / (_SCREEN_HEIGHT - top - bottom)
        by_id[name] = Fixations.of(x, y, seconds[rows]).take(np.isfinite(x + y))
    if lost := len(table) - sum(map(len, by_id.values())):
        notes.append(f"{path.name}: rows without a position are left out ({lost:,}).")
    return FixationTable(path, by_id, set(by_id) - set(pads), notes)


def _published_split(folder: Path, problems: Problems) -> dict[str, str]:
    if not (path := find_file(folder, "mimic_part.csv")):
        return {}
    table = read_table(path, ("image_id", "phase"))
    return {
        image_id(row["image_id"]): read_split(row["phase"], table.where(number), problems)
        for number, row in enumerate(table.rows())
    }


def read(sheet: Path, problems: Problems) -> Listing:
    folder = sheet.parent
    table = read_table(sheet, ("dicom_id", *CLASSES))
    problems.notes += table.notes
    images = images_by_id(folder, table.text("dicom_id"))
    report_absent(sheet, table.text("dicom_id"), images, problems)
    flags = np.stack([table.numbers(name, missing=0) == 1 for name in CLASSES], axis=1)
    has_pads = all(name in table for name in _PADS)
    margins = np.stack([table.numbers(name, missing=np.nan) for name in _PADS], axis=1) if has_pads else None
    splits = _published_split(folder, problems)
    entries, unclear, pads = [], [], {}
    for number, row in enumerate(table.rows()):
        if (name := row["dicom_id"]) not in images:
            continue
        if flags[number].sum() != 1:
            unclear.append(name)
            continue
        in_folder = (SPLIT_NAMES.get(part.casefold()) for part in images[name].relative_to(folder).parts)
        split = splits.get(name) or next(filter(None, in_folder), "")
        row |= {"label": CLASSES[flags[number].argmax()], "patient": row.get("patient_id", "")}
        entries.append(Entry(name, images[name], table.where(number), row, split))
        # A converted copy may have been resized, and only the screen position does not depend on its size.
        if margins is not None and images[name].is_file() and not is_dicom(images[name]):
            left, right, top, bottom = pads[name] = margins[number]
            if not (left + right < _SCREEN_WIDTH and top + bottom < _SCREEN_HEIGHT):
                raise UserError(
                    f"{table.where(number)}: the four image pads are missing, or leave no room for an image."
                )
    if unclear:
        problems.warnings.append(
            f"Cases in {sheet.name} without exactly one class are left out: {some(unclear)}."
        )
    if not any(entry.split for entry in entries):
        problems.notes.append(
            "For VCC-Net's published split, put its mimic_part.csv beside master_sheet.csv."
        )
    listing = Listing("EGD-CXR", sheet, entries, class_order=CLASSES)
    if gaze := find_file(folder, "fixations.csv"):
        with problems.collecting():
            listing.fixations = read_gaze(gaze, table.text("dicom_id"), pads)
    else:
        problems.warnings.append(f"{folder} has no fixations.csv, so no case has gaze.")
    return listing

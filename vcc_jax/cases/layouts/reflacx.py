"""REFLACX (PhysioNet reflacx-xray-localization), with its images from MIMIC-CXR anywhere below the folder."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vcc_jax.cases.layouts.listing import Entry, Listing, images_by_id, read_split, report_absent
from vcc_jax.cases.problems import Problems
from vcc_jax.errors import UserError
from vcc_jax.gaze.fixations import Fixations, FixationTable
from vcc_jax.imaging.reading import image_id
from vcc_jax.tables import read_table

CLASSES = ("normal", "abnormal")
_REQUIRED = ("id", "image", "image_size_x", "image_size_y")
_NOT_FINDINGS = (*_REQUIRED, "split", "dicom_id", "subject_id", "eye_tracking_data_discarded", "other")
_NOT_DISEASE = ("quality_issue", "support_devices")
_NOTHING = ("", "0", "0.0", "false", "none", "nan", "na", "n/a", "-", "[]")
_PRESENT_FROM = 3  # On the readers' scale of certainty, from 0 to 5.
_FIXATION_COLUMNS = ("x_position", "y_position", "timestamp_start_fixation", "timestamp_end_fixation")
_VIEW_COLUMNS = tuple(f"{edge}_shown_from_image" for edge in ("xmin", "ymin", "xmax", "ymax"))


class Reading(NamedTuple):
    row: dict[str, str]
    where: str
    size: tuple[float, float]
    findings: dict[str, bool]


def _findings(row: dict[str, str]) -> dict[str, bool]:
    found = {}
    for name, cell in row.items():
        if name not in _NOT_FINDINGS and re.fullmatch(r"true|false|[0-5]([.,]0*)?", cell.lower()):
            found[name] = cell.lower() == "true" or (cell[0].isdigit() and int(cell[0]) >= _PRESENT_FROM)
    if "other" in row:  # Free text, in which a reader names what the list lacks.
        found["other"] = row["other"].casefold() not in _NOTHING
    disease = any(present for name, present in found.items() if name not in _NOT_DISEASE)
    return found | {"label": disease}


def _columns(readings: Sequence[Reading]) -> dict[str, str]:
    """A finding is present where at least half of the readings that rate it say so."""
    votes = defaultdict(list)
    for reading in readings:
        for name, present in reading.findings.items():
            votes[name].append(present)
    columns = {name: "1" if 2 * sum(own) >= len(own) else "0" for name, own in votes.items()}
    row = readings[0].row
    in_path = re.search(r"p(\d{3,})[/\\]", row["image"])
    patient = row.get("subject_id") or (in_path[1] if in_path else "")
    return columns | {
        "label": CLASSES[int(columns["label"])],
        "patient": patient,
        "readings": str(len(readings)),
    }


def _fixations(folder: Path, reading: Reading) -> tuple[Fixations, Counter[str]]:
    """Those within the part of the image that was on the screen, and how many are left out for each reason."""
    if min(reading.size) <= 0:
        raise UserError(f"{reading.where}: image_size_x and image_size_y must be above 0.")
    table = read_table(
        folder / reading.row["id"] / "fixations.csv", _FIXATION_COLUMNS, optional=_VIEW_COLUMNS
    )
    x, y, start, end = (table.numbers(name, missing=np.nan) for name in _FIXATION_COLUMNS)
    fixations = Fixations.of(x, y, end - start, reading.row["id"])
    is_unseen = np.zeros(len(table), bool)
    if all(name in table for name in _VIEW_COLUMNS):
        height, width = reading.size
        edges = zip(_VIEW_COLUMNS, (0, 0, width, height), strict=True)
        left, top, right, bottom = view = np.array(
            [table.numbers(name, missing=edge) for name, edge in edges]
        )
        is_unseen = (x < left) | (x > right) | (y < top) | (y > bottom)
        fixations = replace(fixations, view=view.T)
    fixations = fixations.in_fractions(*reading.size)
    is_unseen &= fixations.on_image  # Those off the image are counted with all others that are.
    is_lost = ~np.isfinite(x + y + start + end)
    left_out = {"outside the zoomed view": is_unseen & ~is_lost, "without a position or a time": is_lost}
    counts = Counter({reason: int(rows.sum()) for reason, rows in left_out.items()})
    return fixations.take(~is_lost & ~is_unseen), counts


def _split(reading: Reading, problems: Problems) -> str:
    """MIMIC-CXR's validation split is about 1% of it, too few here to choose a checkpoint on."""
    split = read_split(reading.row.get("split", ""), reading.where, problems)
    return "train" if split == "validation" else split


def read(folder: Path, sheets: Sequence[Path], problems: Problems) -> Listing:
    readings, discarded = defaultdict(list), 0
    for sheet in sheets:
        table = read_table(sheet, _REQUIRED)
        problems.notes += table.notes
        sizes = zip(
            table.numbers("image_size_y", missing=0), table.numbers("image_size_x", missing=0), strict=True
        )
        for number, (row, size) in enumerate(zip(table.rows(), sizes, strict=True)):
            if row.get("eye_tracking_data_discarded", "").lower() in ("true", "1", "1.0"):
                discarded += 1
            else:
                readings[image_id(row["image"])].append(
                    Reading(row, table.where(number), size, _findings(row))
                )
    if discarded:
        problems.notes.append(
            f"Readings whose eye tracking the authors discarded are left out ({discarded:,})."
        )
    images = images_by_id(folder, readings)
    report_absent(sheets[0].parent, readings, images, problems)
    entries, by_id, left_out = [], {}, Counter[str]()
    for name, path in tqdm(images.items(), desc="Reading fixations", unit=" cases", delay=1, disable=None):
        own = readings[name]
        entries.append(Entry(name, path, own[0].where, _columns(own), _split(own[0], problems)))
        with problems.collecting():
            parts, counts = zip(*(_fixations(sheets[0].parent, reading) for reading in own), strict=True)
            by_id[name] = Fixations.join(parts)
            left_out = sum(counts, left_out)
    problems.notes += [f"Fixations {reason} are left out ({count:,})." for reason, count in left_out.items()]
    if any(entry.split for entry in entries):
        problems.notes.append(
            "MIMIC-CXR's validate cases count as train, and a validation split is drawn from train."
        )
    return Listing("REFLACX", sheets[0].parent, entries, FixationTable(sheets[0].parent, by_id), CLASSES)

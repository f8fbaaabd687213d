"""What a built data set says of its cases, in the form that cases/layouts/built.py reads."""

import logging
from collections.abc import Mapping, Sequence

from vcc_jax.cases.case import Case, OverlayFile
from vcc_jax.cases.file_facts import File
from vcc_jax.cases.layouts import built
from vcc_jax.cases.patients import names_a_patient
from vcc_jax.records.dataset import Dataset
from vcc_jax.tables import column_key
from vcc_jax.tasks.multi_label import UNKNOWN
from vcc_jax.tasks.task import Task

logger = logging.getLogger(__name__)

_FILE_COLUMNS = ("image", "mask", "gaze_map")


def patient_names(cases: Sequence[Case], dicom_patient_ids: bool) -> dict[str, str]:
    """By the id of each case that has a patient.

    Users see the ids in their table, but may not know of those in DICOM headers. A hash of such an id could
    be reversed by trying every number, so the pseudonym comes from the patient's pixels.
    """
    listed = {case.patient for case in cases if names_a_patient(case.columns.get("patient", ""))}
    pseudonyms: dict[str | None, str] = {
        case.patient: f"patient-{case.pixels[:12]}"
        for case in reversed(cases)
        if case.patient and case.patient not in listed and not dicom_patient_ids
    }
    if pseudonyms:
        logger.info(f"The {len(pseudonyms):,} patient ids that only DICOM headers give become pseudonyms.")
    return {
        case.id: pseudonyms.get(case.patient, name) for case in cases if (name := case.patient_as_written)
    }


def make_manifest(
    dataset: Dataset, patients: Mapping[str, str], numbers: Mapping[File, int]
) -> built.Manifest:
    """`numbers` has each file's record among the originals."""
    task, settings = dataset.task, dataset.settings
    left_out = _path_columns(dataset.cases) | {"label"}  # Beside findings, it would pass for the label.

    def columns(case: Case) -> dict[str, str]:
        kept = {name: cell for name, cell in case.columns.items() if name not in left_out}
        return (
            kept | _label_cells(case, task) | ({"patient": patients[case.id]} if case.id in patients else {})
        )

    return {
        "format": built.FORMAT,
        "applied": {key: getattr(settings, key) for key in built.APPLIED_KEYS},
        "bit_depth": dataset.bit_depth,
        "classes": list(task.classes),
        "has_findings": task.is_multi_label,
        "has_order": task.is_ordered or bool(settings.classes),
        "positive_class": task.positive_class,
        "cases": [_stored(case, columns(case), numbers) for case in dataset.cases],
    }


def _path_columns(cases: Sequence[Case]) -> set[str]:
    """The columns that name source files, under the role's name or their own."""
    names = {name for case in cases for name in case.columns} - {"id"}
    return {
        name
        for name in names
        for role in names.intersection(_FILE_COLUMNS)
        if all(case.columns.get(name) == case.columns.get(role) for case in cases)
    }


def _label_cells(case: Case, task: Task) -> dict[str, str]:
    if not isinstance(case.label, tuple):
        return {"label": task.name_of(case.label)}
    states = zip(task.classes, case.label, strict=True)
    return {column_key(name): "" if state == UNKNOWN else str(state) for name, state in states}


def _stored(case: Case, columns: dict[str, str], numbers: Mapping[File, int]) -> built.StoredCase:
    image = numbers[File("image", case.image)]
    stored: built.StoredCase = {"id": case.id, "split": case.split, "columns": columns, "image": image}
    if isinstance(case.mask, OverlayFile):
        stored["mask"] = numbers[File("mask", case.mask.path)]
    elif case.mask is not None:
        ranges = [(int(start), int(stop)) for start, stop in case.mask.ranges]
        stored["run_lengths"] = {"ranges": ranges, "side": case.mask.side}
    if case.gaze_map is not None:
        stored["gaze_map"] = numbers[File("gaze_map", case.gaze_map.path)]
    if own := case.fixations:
        stored["fixations"] = {
            "x": own.x.tolist(),
            "y": own.y.tolist(),
            "weight": own.weight.tolist(),
            "reader": own.reader.tolist(),
        }
    return stored

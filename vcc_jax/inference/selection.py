"""Which of a folder's cases an evaluation scores, and whether they are the run's own."""

import dataclasses
import logging
from pathlib import Path

from vcc_jax.cases.case import SPLITS
from vcc_jax.errors import UserError, choose
from vcc_jax.inference.predictor import Predictor
from vcc_jax.records.columns import columns_fingerprint
from vcc_jax.records.dataset import Dataset
from vcc_jax.runs.evaluations import Kind, plain_evaluation
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions
from vcc_jax.runs.recognition import Recognition, recognise
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import Seen

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Selection:
    indices: list[int]  # Into the data set.
    splits: list[str]  # The role that each of these cases had for the run.
    notes: list[str]


def select(run: Run, seen: Seen, dataset: Dataset, data: Path, split: str, unrelated: bool) -> Selection:
    """A case that the run trained or validated on keeps that role, whatever the folder says."""
    wanted = choose({"all": SPLITS, **{name: (name,) for name in SPLITS}}, split, "split")
    used = {case.id for case in dataset.cases}
    # A case that the folder's own checks leave out may still tie a test case to one that the run has seen.
    left_out = [case for case in dataset.catalogue.listed if case.id not in used]
    recognition = recognise(seen, dataset.cases + left_out, unrelated)
    if "test" in wanted and not unrelated:
        _refuse_doubts(run, seen, recognition, data)
    indices = [index for index, name in enumerate(recognition.splits[: len(dataset)]) if name in wanted]
    if not indices:
        raise UserError(
            f"{data} has no {split} case that {run} has not used otherwise. --split all scores every case."
        )
    splits = [recognition.splits[index] for index in indices]
    dropped = len(dataset.indices("test")) - len(indices)
    if split == "test" and dropped:
        log.info(
            f"{dropped:,} cases are left out, because the run trained or validated on them or their patients."
        )
    notes = []
    if seen.sources and set(splits) != {"test"}:
        notes.append("These are not only test cases: where the run has seen them, the scores are optimistic.")
    if unrelated:
        notes.append("With --unrelated, cases that only share an id with a training case count as new.")
    return Selection(indices, splits, notes)


def _refuse_doubts(run: Run, seen: Seen, recognition: Recognition, data: Path) -> None:
    if not seen.is_complete:
        raise UserError(
            f"{run} started from a run whose training cases are unknown, so they may be among those of {data}. "
            "If that run was trained on other patients, pass --unrelated."
        )
    if doubtful := recognition.doubtful:
        raise UserError(
            f"{len(doubtful):,} cases of {data}, such as {doubtful[0].id!r}, have the id or the patient id of a "
            f"case that {run} trained or validated on, and no picture shows whether they are the same. "
            "If they are, take them out of the folder. If it only reuses the ids, pass --unrelated."
        )


def is_own_data(predictor: Predictor, seen: Seen, dataset: Dataset, selection: Selection) -> bool:
    """Whether it is the data that the run was trained with, and still has the same test cases."""
    record, own = predictor.run.record, seen.sources[0]
    assert record.data is not None
    held_out = own.images("test")
    listed = {case.pixels for case in dataset.cases if case.split == "test"}
    roles = zip(selection.indices, selection.splits, strict=True)
    scored = {dataset.cases[index].pixels for index, split in roles if split == "test"}
    if not (scored.issubset(held_out) and held_out.issubset(listed)):
        return False
    # Training may have left out other cases than evaluation does, so its choice is made again.
    used = {trace.id for trace in own.traces}
    cases = [
        case
        for case in dataset.catalogue.listed
        if own.hashed(case.id) in used or (case.split in ("test", "") and case.pixels in held_out)
    ]
    found = dataclasses.replace(dataset.catalogue, cases=cases).fingerprint()
    found |= columns_fingerprint(dataset, predictor.settings.input.columns)
    # Evaluation makes no splits, and no score depends on the domains.
    compared = record.data.keys() - {"splits", "domains"}
    return all(found.get(part) == record.data[part] for part in compared)


def is_first_data(run: Run, kind: Kind, predictions: Predictions) -> bool:
    """Imported weights have no data of their own. That of their first plain evaluation takes its place."""
    if (first := plain_evaluation(run)) is None:
        return kind.is_plain
    return _labelled_images(first.predictions()) == _labelled_images(predictions)


def _labelled_images(predictions: Predictions) -> set[tuple[str, str]]:
    labels = map(predictions.task.name_of, predictions.labels)
    return set(zip(predictions.extra[IMAGE_COLUMN], labels, strict=True))

"""Explains the true class of an evaluation's cases, and scores those maps."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from vcc_jax.batches.examples import Example
from vcc_jax.batches.loading import CaseExamples
from vcc_jax.cases.labels import negative_classes
from vcc_jax.errors import UserError
from vcc_jax.inference.grad_cam import GRAD_CAM_OUTPUTS, grad_cam
from vcc_jax.inference.map_scores import MapScores
from vcc_jax.inference.model_facts import facts_of
from vcc_jax.inference.occlusion import MAX_PASSES, Occluder
from vcc_jax.inference.predictor import Predictor
from vcc_jax.records.dataset import Dataset
from vcc_jax.runtime.feature_cache import Loader
from vcc_jax.tasks.task import Task

log = logging.getLogger(__name__)

# Unless it is told how many cases to explain, occlusion gets this many multiplications. Unlike a time, that
# gives the same cases on every machine.
BUDGET = 10**12
FEWEST_CASES, MOST_CASES = 10, 100


def affordable_cases(multiplications: int, available: int) -> int:
    """0 if too few are for a mean to say much. `multiplications` are those of one pass."""
    count = min(BUDGET // (MAX_PASSES * max(multiplications, 1)), MOST_CASES, available)
    return count if count >= min(FEWEST_CASES, available) else 0


def _targets(task: Task, dataset: Dataset, indices: Sequence[int]) -> dict[int, int]:
    """By row, the class to explain: of the cases with a mask or, if there are none, of those with a finding."""
    is_negative = negative_classes(task.classes, task.positive)
    masked, with_finding = {}, {}
    for row, index in enumerate(indices):
        label = task.encode(dataset.cases[index].label)
        target = int(task.class_to_explain(label))
        if task.is_multi_label and label[target] != 1:
            continue
        if dataset.has_mask(index):
            masked[row] = target
        if task.is_multi_label or not (is_negative[target] or (task.is_ordered and target == 0)):
            with_finding[row] = target
    return masked or with_finding


def _grad_cams(
    predictor: Predictor, examples: Loader, longest: int, cases: Sequence[tuple[int, int]], gaze: bool
) -> Iterator[Float[np.ndarray, "rows columns"]]:
    """`cases` are pairs of an index and a target."""

    def load(place: int) -> Example:
        index, target = cases[place]
        return examples(index) | {"target": np.array(target, np.int32)}

    log.info(f"Scoring Grad-CAM on {len(cases):,} cases.")
    outputs = predictor.outputs(
        load, len(cases), gaze, longest=longest, compute=grad_cam, names=GRAD_CAM_OUTPUTS
    )
    return (output["grad_cam"] for output in outputs)


def score_explanations(
    predictor: Predictor,
    examples: CaseExamples,
    with_features: Loader,
    indices: Sequence[int],
    gaze: bool,
    maps: MapScores,
    count: int | None = None,
) -> list[int] | None:
    """Adds to `maps`, and returns the shape of the Grad-CAM that it scored.

    Occlusion and deletion take `count` cases, or as many as are cheap. Grad-CAM takes all that have a mask.
    Occlusion changes pixels, so only Grad-CAM reads the examples `with_features`.
    """
    if count is not None and count < 0:
        raise UserError(f"--explain is a number of cases, so it cannot be {count}.")
    dataset = examples.dataset
    targets = _targets(predictor.task, dataset, indices)
    has_masks = any(dataset.has_mask(indices[row]) for row in targets)
    if not targets or (count == 0 and not has_masks):
        return None
    facts = facts_of(predictor.method_for(gaze), predictor.variables, predictor.summary)
    wanted = affordable_cases(facts.multiplications, len(targets)) if count is None else count
    if count is None and not wanted:
        log.info(
            f"Occlusion is left out: it takes {MAX_PASSES} passes a case. --explain N scores it on N cases."
        )
    sample = sorted(np.random.default_rng(0).permutation(list(targets))[:wanted].tolist())

    grad_cams = {}
    rows = list(targets) if has_masks else sample
    is_worth_compiling = has_masks or bool(count)
    if facts.grad_cam is not None and is_worth_compiling:
        cases = [(indices[row], targets[row]) for row in rows]
        found = _grad_cams(predictor, with_features, examples.longest, cases, gaze)
        grad_cams = dict(zip(rows, found, strict=True))

    if sample:
        log.info(f"Scoring occlusion on {len(sample):,} cases. --explain N sets their number.")
    batch_size = min(len(indices), predictor.settings.train.batch_size)
    for row in tqdm(sorted({*grad_cams, *sample}), unit="case", disable=None, leave=False, delay=1):
        record, own = dataset[indices[row]], {}
        if facts.grad_cam is not None and row in grad_cams:
            own["grad_cam"] = facts.grad_cam.enlarge(grad_cams[row], predictor.method.canvas)
        if row in sample:
            example = examples(indices[row])
            occluder = Occluder(predictor, record, example, targets[row], gaze, batch_size, examples.longest)
            own["occlusion"] = occluder.occlusion()
            maps.add_deletion(row, occluder.deletion(own))
        maps.add_explanations(row, record, own)
    return list(grad_cams[rows[0]].shape) if grad_cams else None

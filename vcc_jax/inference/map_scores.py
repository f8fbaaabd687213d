"""Collects, image by image, how well a model's maps match gaze and lesion masks."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import Example
from vcc_jax.batches.inputs import CaseExamples
from vcc_jax.errors import UserError
from vcc_jax.evaluation.attention import (
    attention_scores,
    localisation_scores,
    mean_with_interval,
    reader_agreement,
)
from vcc_jax.inference.attribution import GRAD_CAM_OUTPUTS, MAX_PASSES, Occluder, grad_cam
from vcc_jax.inference.model_facts import facts_of
from vcc_jax.inference.predictor import Predictor
from vcc_jax.records.canvas import resize
from vcc_jax.records.dataset import Dataset
from vcc_jax.runtime.feature_cache import Loader
from vcc_jax.scoring.intervals import without_interval
from vcc_jax.scoring.results import Estimate

log = logging.getLogger(__name__)

# Unless it is told how many cases to explain, occlusion gets this many multiplications. Unlike a time, that
# gives the same cases on every machine.
BUDGET = 10**12
FEWEST_CASES, MOST_CASES = 10, 100


class MapScores:
    """Each case's scores of its maps. The maps are not kept, so memory does not grow with them."""

    def __init__(self, dataset: Dataset, summary: DatasetStats | None, count: int) -> None:
        self._dataset = dataset
        self._mean_map = None
        if summary is not None and summary.mean_map.any():
            self._mean_map = resize(np.asarray(summary.mean_map), dataset.frame(0).canvas)
        self.values: dict[str, np.ndarray] = defaultdict(lambda: np.full(count, np.nan))

    def add(self, row: int, pattern: str, scores: dict[str, float]) -> None:
        """Keeps a case's scores. Each one's name fills the `pattern`."""
        for name, value in scores.items():
            self.values[pattern.format(name)][row] = value

    def add_attention(self, row: int, index: int, attention: Float[np.ndarray, "h w"]) -> None:
        """Scores a generated map. `row` counts the evaluated cases, and `index` those of the data set."""
        record = self._dataset[index]
        truth = record["gaze"], record["inside"], record["fixations"]
        self.add(row, "attention_{}", attention_scores(attention, *truth))
        if self._mean_map is not None:
            self.add(row, "attention_{}_mean_map", attention_scores(self._mean_map, *truth))
        maps = self._dataset.reader_maps(index)
        if len(maps) > 1:
            self.add(row, "attention_{}_between_readers", reader_agreement(maps, record["inside"]))
        if record["has_mask"]:
            self.add(row, "attention_{}", localisation_scores(attention, record["mask"], record["inside"]))

    def metrics(self, patients: Sequence[str | None]) -> dict[str, Estimate]:
        found = {
            name: mean_with_interval(values, patients, proportion="pointing" in name)
            for name, values in self.values.items()
        }
        has_attention = "attention_cc" in found
        reason = "the run has no training gaze" if has_attention else "the model generates no attention"
        for name in ("attention_cc", "attention_cc_mean_map"):
            found.setdefault(name, without_interval(reason))
        return dict(sorted(found.items()))


def affordable_cases(multiplications: int, available: int) -> int:
    """The number of cases to occlude, or 0 if that is too few for a mean. `multiplications` are of one pass."""
    count = min(BUDGET // (MAX_PASSES * max(multiplications, 1)), MOST_CASES, available)
    return count if count >= min(FEWEST_CASES, available) else 0


def _targets(predictor: Predictor, dataset: Dataset, indices: Sequence[int]) -> dict[int, int]:
    """By row, the class to explain: of the cases with a finding and, if any has one, a mask."""
    task, stored = predictor.task, predictor.summary and predictor.summary.negative
    background = dataset.background if stored is None else np.flatnonzero(stored).tolist()
    targets = {}
    for row, index in enumerate(indices):
        label = task.encode(dataset.cases[index].label)
        target = int(task.class_to_explain(label))
        is_lowest_grade = task.is_ordered and target == 0
        if label[target] == 1 if task.is_multi_label else not (target in background or is_lowest_grade):
            targets[row] = target
    return {row: target for row, target in targets.items() if dataset.has_mask(indices[row])} or targets


def _grad_cams(
    predictor: Predictor, examples: Loader, longest: int, cases: Sequence[tuple[int, int]], gaze: bool
) -> Iterator[Float[np.ndarray, "rows columns"]]:
    """The Grad-CAM of each of `cases`, which are pairs of an index and a target."""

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
    """Adds the scores of occlusion and Grad-CAM to `maps`, and returns the shape of the latter.

    Occlusion and deletion take `count` cases, or as many as are cheap. Grad-CAM takes all that have a mask.
    Occlusion changes pixels, so only Grad-CAM reads the examples `with_features`.
    """
    if count is not None and count < 0:
        raise UserError(f"--explain is a number of cases, so it cannot be {count}.")
    dataset = examples.dataset
    targets = _targets(predictor, dataset, indices)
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
        record, explained = dataset[indices[row]], {}
        if facts.grad_cam is not None and row in grad_cams:
            explained["grad_cam"] = facts.grad_cam.enlarge(grad_cams[row], predictor.method.canvas)
        if row in sample:
            example = examples(indices[row])
            occluder = Occluder(predictor, record, example, targets[row], gaze, batch_size, examples.longest)
            explained["occlusion"] = occluder.occlusion()
            maps.add(row, "{}_deletion", occluder.deletion(explained))
        for name, values in explained.items() if record["has_mask"] else ():
            maps.add(row, name + "_{}", localisation_scores(values, record["mask"], record["inside"]))
    return list(grad_cams[rows[0]].shape) if grad_cams else None

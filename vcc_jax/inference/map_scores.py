"""Collects, image by image, how well a model's maps match gaze and lesion masks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from vcc_jax.batches.batch import Summary
from vcc_jax.evaluation.attention import (
    attention_scores,
    localisation_scores,
    mean_with_interval,
    reader_agreement,
)
from vcc_jax.records.canvas import resize
from vcc_jax.records.dataset import Dataset
from vcc_jax.records.record import Record
from vcc_jax.scoring.intervals import without_interval
from vcc_jax.scoring.results import Estimate


class MapScores:
    """Only the scores are kept, so memory does not grow with the maps."""

    def __init__(self, dataset: Dataset, summary: Summary | None, count: int) -> None:
        self._dataset = dataset
        self._mean_map = None
        if summary is not None and summary.mean_map.any():
            self._mean_map = resize(np.asarray(summary.mean_map), dataset.frame(0).canvas)
        self.values: dict[str, np.ndarray] = defaultdict(lambda: np.full(count, np.nan))

    def _keep(self, row: int, pattern: str, scores: dict[str, float]) -> None:
        for name, value in scores.items():
            self.values[pattern.format(name)][row] = value

    def add_attention(self, row: int, index: int, attention: Float[np.ndarray, "h w"]) -> None:
        """`row` counts the evaluated cases; `index` is the case's place in the data set."""
        record = self._dataset[index]
        truth = record["gaze"], record["inside"], record["fixations"]
        self._keep(row, "attention_{}", attention_scores(attention, *truth))
        if self._mean_map is not None:
            self._keep(row, "attention_{}_mean_map", attention_scores(self._mean_map, *truth))
        maps = self._dataset.reader_maps(index)
        if len(maps) > 1:
            self._keep(row, "attention_{}_between_readers", reader_agreement(maps, record["inside"]))
        if record["has_mask"]:
            self._keep(row, "attention_{}", localisation_scores(attention, record["mask"], record["inside"]))

    def add_explanations(
        self, row: int, record: Record, maps: Mapping[str, Float[np.ndarray, "h w"]]
    ) -> None:
        """`maps` lie on the canvas, and are named like "occlusion"."""
        if record["has_mask"]:
            for name, values in maps.items():
                self._keep(row, name + "_{}", localisation_scores(values, record["mask"], record["inside"]))

    def add_deletion(self, row: int, scores: dict[str, float]) -> None:
        self._keep(row, "{}_deletion", scores)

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

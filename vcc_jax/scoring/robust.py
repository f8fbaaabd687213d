"""Robust AUC: positives without a shortcut against negatives with it. Reading only the shortcut gives 0."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from vcc_jax.scoring.intervals import (
    Draws,
    Units,
    Weights,
    bootstrap,
    bootstrap_estimate,
    patient_units,
    without_interval,
)
from vcc_jax.scoring.metrics import ROBUST_AUC, Labels, LogOdds, Ranking, mean_of_defined, unweighted
from vcc_jax.scoring.results import Estimate
from vcc_jax.scoring.scores import auc_estimate, rarest_class_size

Shortcut = Float[np.ndarray, " n"]  # 1 where it is present, 0 where it is absent, and NaN where unknown.


class _Contest:
    """The cases whose shortcut points the wrong way for one class."""

    def __init__(self, labels: Labels, log_odds: LogOdds, shortcut: Shortcut, index: int) -> None:
        has_class = labels[:, index] if labels.ndim == 2 else (labels == index).astype(float)
        self.rows = np.flatnonzero(has_class == 1 - shortcut)  # NaN equals nothing.
        self.truth: Bool[np.ndarray, " rows"] = has_class[self.rows] == 1
        self.scores = log_odds[self.rows, index]
        self.ranking = Ranking(self.truth, self.scores)


class RobustAuc:
    """The mean robust AUC of the classes `findings`, each against the rest, where it has cases on both sides."""

    def __init__(
        self, labels: Labels, log_odds: LogOdds, shortcut: Shortcut, findings: Sequence[int]
    ) -> None:
        contests = (_Contest(labels, log_odds, shortcut, index) for index in findings)
        self.contests = [contest for contest in contests if contest.truth.any() and not contest.truth.all()]
        self.cases = len(labels)

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        each = np.full((len(weights), len(self.contests)), np.nan)
        for column, contest in enumerate(self.contests):
            each[:, column], _ = contest.ranking(np.ascontiguousarray(weights[:, contest.rows].T))
        return {ROBUST_AUC: mean_of_defined(each)}

    @property
    def value(self) -> float | None:
        return unweighted(self, self.cases)[ROBUST_AUC]

    def fewest_patients(self, units: Units) -> int:
        """The fewest patients on either side of any class."""
        return min(rarest_class_size(contest.truth, units[contest.rows]) for contest in self.contests)

    def estimate(self, units: Units) -> Estimate:
        if (value := self.value) is None:
            return without_interval("it needs positives without the shortcut and negatives with it")
        if len(self.contests) == 1:
            (contest,) = self.contests
            return auc_estimate(
                contest.truth, contest.scores, patient_units(units[contest.rows], len(contest.rows))
            )
        draws = bootstrap(self, units)[ROBUST_AUC]
        return bootstrap_estimate(value, draws, units, self.fewest_patients(units))

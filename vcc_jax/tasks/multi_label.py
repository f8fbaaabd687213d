"""Each case has any number of findings, and each finding is present, absent or unknown."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy
from jaxtyping import Float

from vcc_jax.scoring.findings import (
    Finding,
    FindingLabels,
    FindingMetrics,
    each_finding,
    fewest_patients,
    score_findings,
)
from vcc_jax.scoring.intervals import Patients, Units, WeightedMetrics
from vcc_jax.scoring.metrics import METRICS, Labels, LogOdds, Probabilities, Truth, of_each_alone, unweighted
from vcc_jax.scoring.results import ScoredCases
from vcc_jax.scoring.scores import HIGHEST_LOSS
from vcc_jax.tasks.task import AnyArray, Label, Task

UNKNOWN = -1  # In a case's label, beside 1 and 0.
NO_FINDING = "none"


class MultiLabel(Task):
    """A task whose `classes` are findings. A label has an entry for each; encoded, an unknown one is NaN."""

    kind = "multi_label"
    is_multi_label = True

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*METRICS, *(f"auc/{name}" for name in self.classes))

    def encode(self, labels: Label | Sequence[Label]) -> FindingLabels:
        values = np.asarray(labels, np.float32)
        if not values.size:
            return values.reshape(0, len(self.classes))
        return np.where(values == UNKNOWN, np.float32(np.nan), values)

    @staticmethod
    def blank_label(classes: int) -> FindingLabels:
        return np.zeros(classes, np.float32)

    def name_of(self, label: Label | Labels) -> str:
        """The label as text, such as "edema; effusion?", where the effusion is unknown."""
        states = zip(self.classes, np.asarray(label), strict=True)
        return (
            "; ".join(name if state == 1 else f"{name}?" for name, state in states if state != 0)
            or NO_FINDING
        )

    def strata(self, labels: Sequence[Label]) -> list[int]:
        """A case counts under its rarest finding. Those without any are a stratum of their own."""
        present = self.encode(labels) == 1
        rarest = np.where(present, present.sum(0), np.inf).argmin(1)
        return np.where(present.any(1), rarest, len(self.classes)).tolist()

    def class_to_explain(self, label: Labels, probabilities: Probabilities | None = None) -> Labels:
        """The most probable of the findings that are present or, without one, of all."""
        ranks = 2.0 * (np.asarray(label) == 1) + (0 if probabilities is None else probabilities)
        return np.asarray(ranks.argmax(-1), np.int32)

    def class_counts(self, labels: Sequence[Label]) -> Float[np.ndarray, " classes"]:
        return (self.encode(labels) == 1).sum(0).astype(float)

    def absent_counts(self, labels: Sequence[Label]) -> Float[np.ndarray, " classes"]:
        return (self.encode(labels) == 0).sum(0).astype(float)

    def rarest_size(self, labels: Labels, units: Units) -> int:
        return fewest_patients(self.findings(labels, np.full(labels.shape, 0.5)), units)

    @staticmethod
    def activate(logits: AnyArray) -> AnyArray:
        return -logits.__array_namespace__().logaddexp(-logits, 0)

    @staticmethod
    def logits(log_probabilities: AnyArray) -> AnyArray:
        xp = log_probabilities.__array_namespace__()
        logs = xp.minimum(log_probabilities, -np.finfo(log_probabilities.dtype).smallest_normal)
        return logs - xp.log(-xp.expm1(logs))

    @staticmethod
    def normalise(probabilities: Probabilities) -> Probabilities:
        return probabilities

    @staticmethod
    def log_odds(log_probabilities: Probabilities) -> LogOdds:
        return of_each_alone(log_probabilities)

    @classmethod
    def ranking_scores(cls, probabilities: Probabilities) -> LogOdds:
        with np.errstate(divide="ignore"):
            return of_each_alone(np.log(probabilities))

    def decide(self, probabilities: Probabilities) -> Labels:
        return (probabilities > 0.5).astype(int)

    def is_correct(self, labels: Labels, probabilities: Probabilities) -> Truth:
        """Whether every known finding is right."""
        return ((self.decide(probabilities) == labels) | np.isnan(labels)).all(-1)

    def findings(
        self, labels: FindingLabels, probabilities: Probabilities, log_odds: LogOdds | None = None
    ) -> list[Finding]:
        """Each finding as two classes, on the cases where it is known."""
        scores = self.ranking_scores(probabilities) if log_odds is None else log_odds
        return each_finding(self.classes, labels, probabilities, scores)

    def validate(self, labels: Labels, log_probabilities: Probabilities) -> dict[str, float | None]:
        """The loss is the mean binary cross-entropy of all known labels."""
        logs = np.asarray(log_probabilities, float)
        findings = self.findings(labels, np.exp(logs), self.log_odds(logs))
        scores = unweighted(FindingMetrics(findings), len(labels))
        of_truth = np.concatenate([np.choose(one.labels, one.log_odds.T) for one in findings])
        losses = np.minimum(-scipy.special.log_expit(of_truth), HIGHEST_LOSS)
        scores["loss"] = float(losses.mean()) if len(losses) else None
        return scores

    @property
    def thresholded(self) -> tuple[str, ...]:
        return self.classes

    def metrics(self, labels: Labels, probabilities: Probabilities, log_odds: LogOdds) -> WeightedMetrics:
        return FindingMetrics(self.findings(labels, probabilities, log_odds))

    def score(
        self,
        labels: Labels,
        probabilities: Probabilities,
        *,
        patients: Patients | None = None,
        log_odds: LogOdds | None = None,
        cuts: Mapping[str, float] | None = None,
        class_counts: Float[np.ndarray, " classes"] | None = None,
    ) -> ScoredCases:
        return score_findings(
            self.findings(labels, probabilities, log_odds), len(labels), patients, cuts or {}
        )

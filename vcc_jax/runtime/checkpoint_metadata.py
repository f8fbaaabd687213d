"""What a checkpoint stores beside its arrays."""

import dataclasses
from typing import Self

from vcc_jax.runs.formats import Stored

_FIELDS = ("auc", "accuracy", "loss", "threshold", "threshold_log_odds")


@dataclasses.dataclass(frozen=True)
class ValidationScores:
    auc: float | None  # None if the validation split has one class.
    accuracy: float
    loss: float  # The prediction's cross-entropy.
    threshold: float | None = None  # On the positive class's probability, if there is such a class.
    threshold_log_odds: float | None = None  # The same threshold, which does not round to 0 or 1.
    # The other metrics, the terms as "loss/<term>", and the thresholds of a task that has several.
    others: dict[str, float | None] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, values: Stored) -> Self:
        """From values by name, as `as_dict` gives them."""
        others = {name: value for name, value in values.items() if name not in _FIELDS}
        return cls(**{name: values[name] for name in _FIELDS if name in values}, others=others)

    def as_dict(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in _FIELDS} | self.others

    def without_thresholds(self) -> dict[str, float | None]:
        return {name: value for name, value in self.as_dict().items() if not is_threshold(name)}


def is_threshold(name: str) -> bool:
    return name.partition("/")[0] in ("threshold", "threshold_log_odds")


@dataclasses.dataclass
class RunningMeans:
    """The steps' metrics since the last logged line. Checkpoints keep them, so resuming changes no line."""

    steps: int = 0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, metrics: dict[str, float]) -> None:
        self.steps += 1
        self.totals = {name: self.totals.get(name, 0.0) + value for name, value in metrics.items()}

    def take(self) -> dict[str, float]:
        """The means so far. The next ones start from nothing."""
        means = {name: total / self.steps for name, total in self.totals.items()}
        self.steps, self.totals = 0, {}
        return means


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    step: int
    scores: ValidationScores | None = None  # Only a best checkpoint that training chose has them.
    unlogged: RunningMeans | None = None  # Only a latest checkpoint has them.
    checksum: str | None = None  # Of the arrays. Saving adds it; format 1 stored none.

    @property
    def threshold(self) -> float | None:
        return self.scores.threshold if self.scores else None

    @property
    def threshold_log_odds(self) -> float | None:
        return self.scores.threshold_log_odds if self.scores else None

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        scores = {name: stored[name] for name in _FIELDS if name in stored} | stored.get("others", {})
        return cls(
            step=stored["step"],
            scores=ValidationScores.of(scores) if "loss" in stored else None,
            unlogged=RunningMeans(**stored["unlogged"]) if "unlogged" in stored else None,
            checksum=stored.get("checksum"),
        )

    def to_stored(self) -> Stored:
        stored: Stored = {"step": self.step, "checksum": self.checksum}
        if self.scores:
            stored |= dataclasses.asdict(self.scores)
        if self.unlogged:
            stored["unlogged"] = dataclasses.asdict(self.unlogged)
        return stored

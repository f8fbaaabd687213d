"""Scores that a config defines: the user's own metrics, and weighted means over cases such as the loss terms."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vcc_jax.configuration.schema import MetricConfig
from vcc_jax.errors import UserError
from vcc_jax.scoring.intervals import Draws, Weights
from vcc_jax.scoring.metrics import Labels, Probabilities, Scores, ratio
from vcc_jax.user_code.blame import blaming


def own_metric_value(
    name: str, entry: MetricConfig, labels: Labels, probabilities: Probabilities
) -> float | None:
    """The value of a user's metric, or None if it gives None or a number that is not finite."""
    assert callable(entry.function), "a stored config holds only the function's name"
    with blaming(f"metrics.{name}", entry.function):
        value = entry.function(labels.copy(), probabilities.copy(), **entry.options)
    if value is None:
        return None
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
        found = f"an array of shape {np.shape(value)}" if np.ndim(value) else f"a {type(value).__name__}"
        raise UserError(f"metrics.{name} must return one number, not {found}.")
    return float(value) if np.isfinite(value) else None


@dataclasses.dataclass(frozen=True, eq=False)
class OwnMetrics:
    """The user's metrics under many weightings. A case's weight is how often the function is given it."""

    entries: Mapping[str, MetricConfig]
    labels: Labels
    probabilities: Probabilities

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        values = {name: np.full(len(weights), np.nan) for name in self.entries}
        for resample, times in enumerate(weights if self.entries else ()):
            rows = np.repeat(np.arange(len(times)), times.astype(int))
            # A resample may lack a class, which a function that is sound on the real cases may refuse.
            ignored = () if (times == 1).all() else (Exception,)
            for name, entry in self.entries.items():
                with (
                    warnings.catch_warnings(action="ignore" if ignored else None),
                    contextlib.suppress(*ignored),
                ):
                    value = own_metric_value(name, entry, self.labels[rows], self.probabilities[rows])
                    values[name][resample] = value
        return values


class CaseValues(NamedTuple):
    values: Scores  # NaN for a case that does not count.
    counts: Scores


@dataclasses.dataclass(frozen=True, eq=False)
class CaseMeans:
    """The means of scores that each case has a value of, under many weightings."""

    scores: Mapping[str, CaseValues]

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        means = {}
        for name, (values, counts) in self.scores.items():
            counted = np.isfinite(values)
            shares = weights[:, counted] * counts[counted]
            means[name] = ratio(shares @ values[counted], shares.sum(1))
        return means

"""Scores that a config defines: the user's own metrics, and weighted means over cases such as the loss terms."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vcc_jax.configuration.schema import MetricConfig
from vcc_jax.errors import UserError
from vcc_jax.scoring.intervals import Draws, Weights
from vcc_jax.scoring.metrics import Labels, Probabilities, Scores, ratio
from vcc_jax.user_code.bundle import blaming


def own_metric_value(
    name: str, entry: MetricConfig, labels: Labels, probabilities: Probabilities
) -> float | None:
    """None where the function gives None or a number that is not finite."""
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
    """A weight is how often a function is given that case."""

    entries: Mapping[str, MetricConfig]
    labels: Labels
    probabilities: Probabilities

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        values = {name: np.full(len(weights), np.nan) for name in self.entries}
        for resample, times in enumerate(weights if self.entries else ()):
            rows = np.repeat(np.arange(len(times)), times.astype(int))
            # A resample may lack a class, which a function that is sound on the real cases may refuse.
            guard = contextlib.nullcontext if (times == 1).all() else _undefined_on_failure
            for name, entry in self.entries.items():
                with guard():
                    value = own_metric_value(name, entry, self.labels[rows], self.probabilities[rows])
                    values[name][resample] = value
        return values


@contextlib.contextmanager
def _undefined_on_failure() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        yield


ATTENTION_CC = "attention_cc"
TERM_PREFIX = "loss/"


class CaseValues(NamedTuple):
    values: Scores  # NaN for a case that does not count.
    counts: Scores


@dataclasses.dataclass(frozen=True, eq=False)
class CaseMeans:
    scores: Mapping[str, CaseValues]

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        means = {}
        for name, (values, counts) in self.scores.items():
            counted = np.isfinite(values)
            own = weights[:, counted] * counts[counted]
            means[name] = ratio(own @ values[counted], own.sum(1))
        return means

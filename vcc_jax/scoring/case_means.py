"""Scores that are a weighted mean over cases, such as attention CC and the loss terms."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vcc_jax.scoring.intervals import Draws, Weights
from vcc_jax.scoring.metrics import Scores, ratio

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

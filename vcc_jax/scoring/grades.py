"""Ordered classes, which count as the grades 0, 1, 2 and so on."""

import numpy as np
from jaxtyping import Float, Int

from vcc_jax.scoring.intervals import Draws, Weights


def expected_grade(probabilities: Float[np.ndarray, "*n grades"]) -> Float[np.ndarray, "*n"]:
    return probabilities @ np.arange(probabilities.shape[-1])


def nearest_grade(probabilities: Float[np.ndarray, "*n grades"]) -> Int[np.ndarray, "*n"]:
    """The grade with the least expected squared error, which is the error that quadratic kappa counts."""
    return np.rint(expected_grade(probabilities)).astype(int).clip(0, probabilities.shape[-1] - 1)


def quadratic_kappa(
    labels: Int[np.ndarray, " n"], predicted: Int[np.ndarray, " n"], weights: Weights
) -> Draws:
    """Cohen's kappa with quadratic weights. NaN if all labels and predictions are one grade."""
    cases = weights.sum(1)
    observed = weights @ (labels - predicted) ** 2
    # Both are sums of whole numbers, so that no disagreement by chance is exactly 0.
    by_chance = cases * (weights @ (labels**2 + predicted**2)) - 2 * (weights @ labels) * (
        weights @ predicted
    )
    return 1 - cases * observed / np.where(by_chance > 0, by_chance, np.nan)

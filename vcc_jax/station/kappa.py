"""How far readers agree beyond chance."""

import numpy as np
from jaxtyping import Float, Int

from vcc_jax.scoring.intervals import (
    Draws,
    Units,
    Weights,
    bootstrap,
    bootstrap_estimate,
    estimate,
    wilson,
    without_interval,
)
from vcc_jax.scoring.results import Estimate

UNREAD = -1


class Ratings:
    """Each reader's class for each image, or `UNREAD`. Every image has two readers or more.

    Two readers give Cohen's kappa and more give Fleiss'. They differ in chance alone: Cohen's keeps each
    reader's own use of the classes, and Fleiss' pools them.
    """

    def __init__(self, chosen: Int[np.ndarray, "images readers"], classes: int, is_ordered: bool) -> None:
        self._is_pair = chosen.shape[1] == 2
        self.name = ("Cohen" if self._is_pair else "Fleiss") + (", quadratic" if is_ordered else "")
        grades = np.arange(classes)
        distances = np.subtract.outer(grades, grades)
        self._costs = (distances / (classes - 1)) ** 2 if is_ordered else (distances != 0).astype(float)
        votes = chosen[..., None] == grades
        counts = votes.sum(1)
        readers = counts.sum(1)
        pairs = readers * (readers - 1)
        self.observed = float(np.mean((counts * (counts - 1)).sum(1) / pairs))  # The share of equal answers.
        self._disagreement = ((counts @ self._costs) * counts).sum(1) / pairs
        pooled = counts / readers[:, None]
        self._shares = (votes[:, 0], votes[:, 1]) if self._is_pair else (pooled, pooled)

    def kappa(self, units: Units) -> Estimate:
        """With an interval from resampling the patients."""
        once = np.ones((1, len(units)))
        value = float(self._kappas(once)[0])
        if np.isnan(value):
            return without_interval("every answer is the same")
        if not self._disagreement.any():  # No resample would differ.
            patients = int(units.max()) + 1
            most_disagreement = 1 - wilson(1.0, patients)[0]
            lowest = max(-1.0, 1 - most_disagreement / float(self._by_chance(once)[0]))
            return estimate(value, (lowest, 1.0), f"Wilson bound, n = {patients}")
        draws = bootstrap(lambda weights: {"kappa": self._kappas(weights)}, units)["kappa"]
        return bootstrap_estimate(value, draws, units)

    def _by_chance(self, weights: Weights) -> Float[np.ndarray, " resamples"]:
        first, second = (weights @ shares / weights.sum(1, keepdims=True) for shares in self._shares)
        return ((first @ self._costs) * second).sum(1)

    def _kappas(self, weights: Weights) -> Draws:
        by_chance = self._by_chance(weights)
        observed = weights @ self._disagreement / weights.sum(1)
        return 1 - observed / np.where(by_chance > 0, by_chance, np.nan)

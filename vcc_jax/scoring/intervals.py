"""95% intervals, and the bootstrap over patients that most of them rest on."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Float, Int

from vcc_jax.scoring.results import Estimate

RESAMPLES = 2000
Z = float(scipy.special.ndtri(0.975))
_WEIGHTS_AT_ONCE = 500_000

Patients: TypeAlias = Sequence[Hashable] | np.ndarray  # The patient of each case.
Units: TypeAlias = Int[np.ndarray, " n"]
Weights: TypeAlias = Float[np.ndarray, "resamples n"]
Draws: TypeAlias = Float[np.ndarray, " resamples"]
WeightedMetrics: TypeAlias = Callable[[Weights], dict[str, Draws]]


def estimate(value: float, bounds: tuple[float, float], method: str) -> Estimate:
    low, high = min(bounds[0], value), max(bounds[1], value)
    return {"value": float(value), "low": float(low), "high": float(high), "method": method}


def without_interval(reason: str, value: float | None = None) -> Estimate:
    return {"value": value, "low": None, "high": None, "reason": reason}


def wilson(share: float, n: float) -> tuple[float, float]:
    centre = share + Z**2 / (2 * n)
    reach = Z * np.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + Z**2 / n)), min(1.0, (centre + reach) / (1 + Z**2 / n))


def wilson_bound(value: float, patients: int, lowest: float = 0.0) -> Estimate:
    """For a score from `lowest` to 1 whose spread cannot be seen, such as a perfect one.

    A mean of n independent numbers in 0..1 varies no more than a proportion of n does; nor does an AUC
    whose smaller class has n members.
    """
    span = 1 - lowest
    low, high = wilson((value - lowest) / span, patients)
    return estimate(value, (lowest + span * low, lowest + span * high), f"Wilson bound, n = {patients}")


def logit_interval(value: float, error: float, quantile: float = Z) -> tuple[float, float]:
    """Stays inside 0..1 and leans away from the nearer end. `value` must be strictly inside."""
    reach = quantile * error / (value * (1 - value))
    return scipy.special.expit(scipy.special.logit(value) - reach), scipy.special.expit(
        scipy.special.logit(value) + reach
    )


def patient_units(patients: Patients | None, n: int) -> Units:
    """Numbers the patients from 0. A case without a patient is a patient of its own."""
    if patients is None:
        return np.arange(n)
    if len(patients) != n:
        raise ValueError(f"There are {n} cases but {len(patients)} patients.")
    numbers: dict[Hashable, int] = {}
    keys = (object() if patient in (None, "") else patient for patient in patients)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def bootstrap(statistics: WeightedMetrics, units: Units, seed: int = 0) -> dict[str, Draws]:
    """Each statistic over resamples of whole patients; a resample is how often it holds each case.

    The same units and seed give the same resamples, which pairs two calls.
    """
    rng = np.random.default_rng(seed)
    count = int(units.max()) + 1
    at_once = max(1, _WEIGHTS_AT_ONCE // len(units))
    blocks = []
    for start in range(0, RESAMPLES, at_once):
        rows = min(at_once, RESAMPLES - start)
        # Each row has numbers of its own, so that one bincount serves all rows.
        drawn = rng.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        times = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)
        blocks.append(statistics(times.astype(float).take(units, axis=1)))
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def bootstrap_name(units: Units) -> str:
    return "bootstrap by patient" if units.max() + 1 < len(units) else "bootstrap"


def bootstrap_estimate(value: float | None, draws: Draws, units: Units) -> Estimate:
    """For a score of any range."""
    if value is None or not np.isfinite(value):
        return without_interval("it is undefined for these cases")
    if bounds := percentile_interval(draws, int(units.max()) + 1):
        return estimate(value, bounds, bootstrap_name(units))
    return without_interval("the resamples do not vary", float(value))


def percentile_interval(draws: Draws, patients: int) -> tuple[float, float] | None:
    """Hesterberg's expanded percentiles, which allow for few patients; None if the draws do not spread."""
    draws = draws[np.isfinite(draws)]
    if patients < 2 or not len(draws):
        return None
    tail = scipy.special.ndtr(
        -np.sqrt(patients / (patients - 1)) * scipy.special.stdtrit(patients - 1, 0.975)
    )
    low, high = np.quantile(draws, [tail, 1 - tail])
    return (low, high) if high - low > 1e-12 else None

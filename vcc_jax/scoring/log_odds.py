"""Log odds, by which cases are ranked: they keep their order where probabilities round to 0 or 1."""

from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

LogOdds: TypeAlias = Float[np.ndarray, "n classes"]  # Of each class against the rest.

# Stands for the logarithm of 0, so that every score is a number that JSON and CSV can hold.
_LOWEST = float(np.finfo(np.float32).min)
_NEARLY_CERTAIN = 1e-4


def from_log_probabilities(log_probabilities: ArrayLike) -> LogOdds:
    logs = np.maximum(np.asarray(log_probabilities, float), _LOWEST)
    if logs.shape[1] == 2:
        return logs - logs[:, ::-1]
    # Only the likeliest class can be too close to 1 for "1 - p", so only its rivals are summed.
    is_likeliest = np.arange(logs.shape[1]) == logs.argmax(1, keepdims=True)
    rivals = scipy.special.logsumexp(np.where(is_likeliest, -np.inf, logs), axis=1, keepdims=True)
    others = np.where(is_likeliest, 0.0, scipy.special.softmax(logs, axis=1))
    rest = np.log1p(-others) + scipy.special.logsumexp(logs, axis=1, keepdims=True)
    return logs - np.where(is_likeliest, rivals, rest)


def of_each_alone(log_probabilities: ArrayLike) -> LogOdds:
    """Of probabilities that need not add up to 1, such as those of findings."""
    logs = np.clip(np.asarray(log_probabilities, float), _LOWEST, -np.finfo(float).smallest_normal)
    return logs - np.log(-np.expm1(logs))


def scores_without_log_odds(probabilities: ArrayLike) -> Float[np.ndarray, "n classes"]:
    """The probabilities, but next to 1 the log odds, which the other classes' probabilities still hold."""
    probabilities = np.asarray(probabilities, float)
    is_certain = probabilities > 1 - _NEARLY_CERTAIN
    rivals = np.sum(probabilities, axis=1, where=~is_certain, keepdims=True)
    log_odds = -np.log(np.clip(rivals, np.finfo(float).smallest_subnormal, _NEARLY_CERTAIN))
    return np.where(is_certain, log_odds, probabilities)


def halfway(lower: float, upper: float) -> float:
    """The log odds of the mean of two probabilities, which are given as log odds."""
    both = np.array([lower, upper])
    return float(
        scipy.special.logsumexp(scipy.special.log_expit(both))
        - scipy.special.logsumexp(scipy.special.log_expit(-both))
    )

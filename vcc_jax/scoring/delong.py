"""DeLong's variance of an AUC, in Obuchowski's form for patients with several images."""

import numpy as np

from vcc_jax.scoring.intervals import Units
from vcc_jax.scoring.metrics import Scores, Truth


def placements(truth: Truth, scores: Scores) -> Scores:
    """The share of the other class that each case is rightly ordered against; its mean is the AUC."""

    def share_below(ours: Scores, theirs: Scores) -> Scores:
        theirs = np.sort(theirs)
        below, not_above = np.searchsorted(theirs, ours, "left"), np.searchsorted(theirs, ours, "right")
        return (below + not_above) / (2 * len(theirs))  # A tie counts half.

    result = np.empty(len(scores))
    result[truth] = share_below(scores[truth], scores[~truth])
    result[~truth] = 1 - share_below(scores[~truth], scores[truth])
    return result


def standard_error(truth: Truth, placed: Scores, units: Units) -> float:
    """Of the AUC or, given the difference of two models' placements, of their difference.

    It is 0 where the data cannot tell: with one patient in a class, or no spread in the placements.
    """
    count = int(units.max()) + 1
    residuals, variance = [], 0.0
    for members in (truth, ~truth):
        patients = len(np.unique(units[members]))
        if patients < 2:
            return 0.0
        deviations = placed[members] - placed[members].mean()
        residual = np.bincount(units[members], deviations, count) / members.sum()
        variance += patients / (patients - 1) * residual @ residual
        residuals.append(residual)
    variance += 2 * count / (count - 1) * residuals[0] @ residuals[1]
    return float(np.sqrt(variance)) if variance > 1e-24 else 0.0

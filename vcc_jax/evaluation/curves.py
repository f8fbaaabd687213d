"""The points of ROC and calibration curves, as lists that JSON can hold."""

import numpy as np
from numpy.typing import ArrayLike

from vcc_jax.scoring.metrics import Truth, calibration_bins


def roc_curve(labels: ArrayLike, scores: ArrayLike) -> dict[str, list[float]] | None:
    """From (0, 0) to (1, 1), a point for each score; `labels` are true for positives. None with one class."""
    truth = np.asarray(labels, bool)
    if truth.all() or not truth.any():
        return None
    levels, level_of = np.unique(-np.asarray(scores, float), return_inverse=True)

    def share_called(members: Truth) -> list[float]:
        counts = np.bincount(level_of[members], minlength=len(levels))
        return [0.0, *(counts.cumsum() / members.sum()).tolist()]

    return {"false_positive_rate": share_called(~truth), "true_positive_rate": share_called(truth)}


def calibration_curve(
    labels: ArrayLike, probabilities: ArrayLike, positive: int | None
) -> dict[str, list[float]]:
    """For each bin with a case: the mean stated probability, the share that came true, and the count."""
    bins, stated, happened = calibration_bins(np.asarray(labels), np.asarray(probabilities, float), positive)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return {
        "predicted": (np.bincount(bins, stated) / counts).tolist(),
        "observed": (np.bincount(bins, happened) / counts).tolist(),
        "count": counts.tolist(),
    }

"""What gaze tells of the label without the image: logistic regression on a few numbers about each reading."""

import numpy as np
import scipy
from jaxtyping import Float

from vcc_jax.records.canvas import Frame, resize
from vcc_jax.records.record import Record
from vcc_jax.scoring.metrics import Labels, Probabilities
from vcc_jax.tasks.task import Task

Features = Float[np.ndarray, "n features"]

_GRID = (4, 4)
_LEVELS = (0.1, 0.5)  # Of the map's peak.


def describe_gaze(record: Record, frame: Frame) -> Float[np.ndarray, " features"]:
    """Whether there is gaze, how many fixations, for how long, over how much of the image, and roughly where."""
    gaze, durations = record["gaze"][frame.box], record["fixations"][:, 2]
    areas = [np.log1p(100 * np.mean(gaze > level)) for level in _LEVELS]
    cells = resize(gaze, _GRID).ravel()
    amounts = [record["has_gaze"], np.log1p(len(durations)), np.log1p(durations.sum()), *areas]
    return np.array([*amounts, *cells / (cells.sum() or 1)], float)


def _fit(features: Features, truth: Float[np.ndarray, " n"]) -> Float[np.ndarray, " features+1"]:
    """Weights under a standard normal prior, followed by the intercept."""
    design = np.column_stack([features, np.ones(len(features))])
    is_weight = np.arange(design.shape[1]) < features.shape[1]

    def loss_and_slope(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, shrunk = design @ weights, weights * is_weight
        loss = np.sum(np.logaddexp(0, logits) - truth * logits) + shrunk @ shrunk / 2
        return loss, design.T @ (scipy.special.expit(logits) - truth) + shrunk

    return scipy.optimize.minimize(loss_and_slope, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B").x


def gaze_only_probabilities(
    task: Task, training: Features, labels: Labels, scored: Features
) -> Probabilities:
    """Each class is fitted against the rest. Nothing of `scored` enters the fit, not even its scale."""
    mean, spread = training.mean(0), np.where(np.ptp(training, axis=0) > 0, training.std(0), 1)
    training, scored = (training - mean) / spread, (scored - mean) / spread
    truths = labels if task.is_multi_label else np.eye(len(task.classes))[labels]
    columns = []
    for truth in truths.T:
        known = ~np.isnan(truth)
        *weights, intercept = _fit(training[known], truth[known])
        columns.append(scipy.special.expit(scored @ weights + intercept))
    return task.normalise(np.column_stack(columns))

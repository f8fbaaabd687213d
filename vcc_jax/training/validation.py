"""Scores the validation split, which alone picks the checkpoint and the threshold."""

from typing import Any

import numpy as np

from vcc_jax.batches.loading import CaseExamples
from vcc_jax.errors import TrainingError
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Variables
from vcc_jax.scoring.scores import validation_scores


def validate(
    forward: Forward, variables: Variables, examples: CaseExamples, batch_size: int, step: int
) -> dict[str, Any]:
    """AUC (None with one class), accuracy, loss (the prediction's cross-entropy) and threshold."""
    dataset = examples.dataset
    cases = dataset.indices("validation")
    outputs = forward.each(
        variables, lambda row: examples(cases[row]), len(cases), batch_size, examples.longest
    )
    log_probabilities = np.array([output["log_probabilities"] for output in outputs])
    if np.isnan(log_probabilities).any():
        raise TrainingError(f"The validation predictions are not finite at step {step}.")
    labels = np.array([dataset.cases[index].label for index in cases])
    return validation_scores(labels, log_probabilities, dataset.positive)


def is_better(scores: dict[str, Any], best: dict[str, Any] | None) -> bool:
    """The loss settles equal AUCs, which are common on small splits.

    With one class there is no AUC, and the loss favours whichever weights lean to that class. The latest win.
    """
    if best is None or scores["auc"] is None or best["auc"] is None:
        return True
    return (scores["auc"], -scores["loss"]) > (best["auc"], -best["loss"])

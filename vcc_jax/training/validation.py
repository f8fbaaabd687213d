"""Scores the validation split, which alone picks the checkpoint and the threshold."""

from typing import Any

import numpy as np

from vcc_jax.data.case_examples import CaseExamples
from vcc_jax.errors import TrainingError
from vcc_jax.evaluation.scores import auc, choose_threshold
from vcc_jax.training.forward import Forward
from vcc_jax.training.method import Variables


def validate(
    forward: Forward, variables: Variables, examples: CaseExamples, batch_size: int, step: int
) -> dict[str, Any]:
    """AUC (None with one class), accuracy, loss (the prediction's cross-entropy) and threshold."""
    dataset = examples.dataset
    cases = dataset.indices("validation")
    outputs = forward.each(
        variables, lambda row: examples(cases[row]), len(cases), batch_size, examples.longest
    )
    probabilities = np.array([output["probabilities"] for output in outputs], float)
    if not np.isfinite(probabilities).all():
        raise TrainingError(f"The validation predictions are not finite at step {step}.")
    labels = np.array([dataset.cases[index].label for index in cases])
    positive = dataset.positive
    return {
        "auc": auc(labels, probabilities),
        "accuracy": float(np.mean(probabilities.argmax(1) == labels)),
        "loss": float(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-30)).mean()),
        "threshold": None
        if positive is None
        else choose_threshold(labels == positive, probabilities[:, positive]),
    }


def merit(scores: dict[str, Any]) -> tuple[float, float]:
    """Higher is better. The loss settles equal AUCs, which are common on small splits."""
    return scores["auc"] or 0.0, -scores["loss"]

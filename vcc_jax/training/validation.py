"""Scores the validation split, which alone picks the checkpoint and the threshold."""

import numpy as np

from vcc_jax.batches.loading import CaseExamples
from vcc_jax.errors import TrainingError
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.notes import ValidationScores


def validate(
    forward: Forward, variables: Variables, examples: CaseExamples, batch_size: int, step: int
) -> ValidationScores:
    dataset = examples.dataset
    cases = dataset.indices("validation")
    outputs = forward.each(
        variables, lambda row: examples(cases[row]), len(cases), batch_size, examples.longest
    )
    log_probabilities = np.array([output["log_probabilities"] for output in outputs])
    if np.isnan(log_probabilities).any():
        raise TrainingError(f"The validation predictions are not finite at step {step}.")
    labels = dataset.task.encode([dataset.cases[index].label for index in cases])
    return ValidationScores.of(dataset.task.validate(labels, log_probabilities))


def log_entries(scores: ValidationScores | None) -> dict[str, float | None]:
    if scores is None:
        return {}
    return {
        "validation/auc": scores.auc,
        "validation/accuracy": scores.accuracy,
        "validation/loss": scores.loss,
    }


def is_better(scores: ValidationScores, best: ValidationScores | None) -> bool:
    """The loss settles equal AUCs, which are common on small splits.

    With one class there is no AUC, and the loss favours whichever weights lean to that class. The latest win.
    """
    if best is None or scores.auc is None or best.auc is None:
        return True
    return (scores.auc, -scores.loss) > (best.auc, -best.loss)

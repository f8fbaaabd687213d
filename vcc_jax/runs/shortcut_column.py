"""The column of predictions.csv that says which cases have the shortcut."""

import numpy as np

from vcc_jax.cases.shortcuts import finding_classes, shortcut_state
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring.robust import RobustAuc, Shortcut
from vcc_jax.tasks.task import Task

SHORTCUT_COLUMN = "shortcut"


def shortcut_cells(shortcut: Shortcut) -> list[str]:
    return ["" if np.isnan(state) else str(int(state)) for state in shortcut]


def read_shortcut(predictions: Predictions) -> Shortcut:
    cells = zip(predictions.ids, predictions.extra[SHORTCUT_COLUMN], strict=True)
    return np.array(
        [shortcut_state(cell, SHORTCUT_COLUMN, f"The prediction of {case!r}") for case, cell in cells]
    )


def robust_auc_of(predictions: Predictions, task: Task) -> RobustAuc:
    return RobustAuc(
        predictions.labels, predictions.scores, read_shortcut(predictions), finding_classes(task)
    )

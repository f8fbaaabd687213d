"""The further columns of predictions.csv: a case's attention CC, its share of each loss term, and its shortcut."""

from collections.abc import Mapping

import numpy as np

from vcc_jax.cases.shortcuts import finding_classes, shortcut_state
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring.metrics import Scores
from vcc_jax.scoring.own_metrics import ATTENTION_CC, TERM_PREFIX, CaseValues
from vcc_jax.scoring.robust import RobustAuc, Shortcut
from vcc_jax.tasks.task import Task

_COUNT = "count/"  # Before a score's name. Without this column, each case counts once.


def as_columns(scores: Mapping[str, CaseValues]) -> dict[str, list[str]]:
    def cells(numbers: Scores) -> list[str]:
        return [repr(number) if np.isfinite(number) else "" for number in numbers.tolist()]

    columns = {}
    for name, (values, counts) in scores.items():
        columns[name] = cells(values)
        if (counts[np.isfinite(values)] != 1).any():
            columns[_COUNT + name] = cells(counts)
    return columns


def stored_names(predictions: Predictions) -> list[str]:
    return [name for name in predictions.extra if name == ATTENTION_CC or name.startswith(TERM_PREFIX)]


def read_case_values(predictions: Predictions) -> dict[str, CaseValues]:
    numbers = predictions.numbers
    return {
        name: CaseValues(
            numbers(name),
            numbers(_COUNT + name) if _COUNT + name in predictions.extra else np.ones(len(predictions)),
        )
        for name in stored_names(predictions)
    }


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

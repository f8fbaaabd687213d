"""The columns of predictions.csv that hold each case's attention CC and its share of each loss term."""

from collections.abc import Mapping

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring.case_means import ATTENTION_CC, TERM_PREFIX, CaseValues
from vcc_jax.scoring.metrics import Scores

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
    def numbers(column: str) -> Scores:
        try:
            return np.array([cell or "nan" for cell in predictions.extra[column]], float)
        except ValueError as error:
            raise UserError(
                f"The column {column!r} of the predictions must hold numbers: {error}."
            ) from error

    return {
        name: CaseValues(
            numbers(name),
            numbers(_COUNT + name) if _COUNT + name in predictions.extra else np.ones(len(predictions)),
        )
        for name in stored_names(predictions)
    }

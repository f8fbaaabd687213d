"""predictions.csv: a row for each case, written by `vcc evaluate` or by any other tool."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.evaluation.metrics import Labels, Probabilities
from vcc_jax.files import write_csv
from vcc_jax.tables import Table, column_key, read_table

log = logging.getLogger(__name__)

FILE_NAME = "predictions.csv"
_COLUMNS = ("id", "split", "patient", "label", "predicted")
_ROUNDING = 0.0051  # For each class: other tools may keep two decimals.


@dataclass(frozen=True, eq=False)
class Predictions:
    """`labels` are indices into `classes`. An unknown split or patient is empty text."""

    ids: Sequence[str]
    splits: Sequence[str]
    patients: Sequence[str | None]
    labels: Labels
    probabilities: Probabilities
    classes: Sequence[str]
    extra: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Sequence[int]) -> "Predictions":
        def pick(column: Sequence[Any]) -> list[Any]:
            return [column[row] for row in rows]

        index = np.asarray(rows, int)
        columns = pick(self.ids), pick(self.splits), pick(self.patients)
        extra = {name: pick(column) for name, column in self.extra.items()}
        return Predictions(*columns, self.labels[index], self.probabilities[index], self.classes, extra)

    def of_split(self, split: str) -> "Predictions":
        return self.take([row for row, name in enumerate(self.splits) if name == split])


def write_predictions(path: Path, predictions: Predictions) -> None:
    """Probabilities keep every digit, so that the file gives the same metrics again."""
    classes, probabilities = predictions.classes, np.asarray(predictions.probabilities, float)
    if taken := [name for name in predictions.extra if column_key(name) in _COLUMNS or _class_of(name)]:
        raise ValueError(f"An extra column cannot be called {taken[0]!r}: it would be read as another.")
    columns = [
        predictions.ids,
        predictions.splits,
        predictions.patients,
        [classes[label] for label in predictions.labels],
        [classes[label] for label in probabilities.argmax(1)],
        *probabilities.T.tolist(),
        *predictions.extra.values(),
    ]
    header = [*_COLUMNS, *(f"p_{name}" for name in classes), *predictions.extra]
    write_csv(Path(path), header, zip(*columns, strict=True))


def read_predictions(path: Path) -> Predictions:
    """Needs `id`, `label` and a `p_<class>` column for each class; of two classes, one column will do."""
    table = read_table(path, ("id", "label"))
    if not len(table):
        raise UserError(f"{path} has no rows below its header.")
    classes, probabilities = _read_probabilities(table)
    labels = _read_classes(table, "label", classes)
    splits, patients = (
        table.text(name) if name in table else [""] * len(table) for name in ("split", "patient")
    )
    splits = [split.lower() for split in splits]
    _check_ids(table, splits)
    if "predicted" in table:
        likeliest = (classes[index] for index in probabilities.argmax(1))
        pairs = zip(table.text("predicted"), likeliest, strict=True)
        if differing := sum(class_key(written) != class_key(name) for written, name in pairs):
            log.warning(
                f"{path}: `predicted` is not the most probable class in {differing} rows; using that."
            )
    others = [name for name in table.header if column_key(name) not in _COLUMNS and not _class_of(name)]
    extra = {column_key(name): table.text(name) for name in others}
    return Predictions(table.text("id"), splits, patients, labels, probabilities, classes, extra)


def class_key(name: str) -> str:
    """Equal for spellings of one class, such as "No finding" and "no_finding", or "1" and "1.0"."""
    key = column_key(name)
    return key[:-2] if key.endswith((".0", ",0")) and key[:-2].lstrip("-").isdigit() else key


def find_class(name: str, classes: Sequence[str]) -> int | None:
    if name in classes:
        return classes.index(name)
    alike = [index for index, known in enumerate(classes) if class_key(known) == class_key(name)]
    return alike[0] if len(alike) == 1 else None


def _class_of(column: str) -> str:
    return column[2:].strip() if column_key(column).startswith("p_") else ""


def _read_probabilities(table: Table) -> tuple[list[str], Probabilities]:
    # Each column is read apart, as two classes may differ only in case.
    found = [
        (_class_of(name), replace(table, header=(name,), cells=(cells,)).numbers(name))
        for name, cells in zip(table.header, table.cells, strict=True)
        if _class_of(name)
    ]
    if not found:
        raise UserError(
            f"{table.path} has no probabilities. Add a column p_<class> for each class, "
            f"such as 'p_{table.text('label')[0]}'."
        )
    if len(found) == 1:
        ((name, values),) = found
        others = {
            class_key(label): label for label in table.text("label") if class_key(label) != class_key(name)
        }
        others.pop("", None)
        if len(others) != 1:
            raise UserError(f"{table.path} has only the column 'p_{name}'. Add one for each other class.")
        found.insert(0, (others.popitem()[1], 1 - values))
    classes, probabilities = [name for name, _ in found], np.column_stack([values for _, values in found])
    if len(set(classes)) < len(classes):
        raise UserError(
            f"{table.path} has two columns called 'p_{max(classes, key=classes.count)}'. Keep one."
        )
    outside = ((probabilities < 0) | (probabilities > 1 + 1e-6)).any(1)
    if (wrong := outside | (np.abs(probabilities.sum(1) - 1) > _ROUNDING * len(classes))).any():
        row = int(wrong.argmax())
        raise UserError(
            f"{table.where(row)}: the p_ columns must lie in 0..1 and add up to 1, but are "
            f"{', '.join(f'{value:g}' for value in probabilities[row, :10])}. Are they logits or percentages?"
        )
    return classes, probabilities


def _read_classes(table: Table, column: str, classes: list[str]) -> Labels:
    written = table.text(column)
    indices = {name: find_class(name, classes) for name in dict.fromkeys(written)}
    for name, index in indices.items():
        if index is None:
            raise UserError(
                f"{table.where(written.index(name))}: the {column} {name!r} has no probability column. "
                f"The classes with one are {', '.join(classes[:40])}."
            )
    return np.array([indices[name] for name in written])


def _check_ids(table: Table, splits: list[str]) -> None:
    first: dict[tuple[str, str], int] = {}
    for row, case in enumerate(zip(table.text("id"), splits, strict=True)):
        if not case[0]:
            raise UserError(f"{table.where(row)}: the id is empty.")
        if first.setdefault(case, row) != row:
            raise UserError(
                f"{table.where(row)}: the id {case[0]!r} is also on line {table.lines[first[case]]}."
            )

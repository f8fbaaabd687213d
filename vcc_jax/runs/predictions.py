"""predictions.csv: a row for each case, written by `vcc evaluate` or by any other tool."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from scipy import special

from vcc_jax.errors import UserError
from vcc_jax.files import write_csv
from vcc_jax.scoring.log_odds import LogOdds, scores_without_log_odds
from vcc_jax.scoring.metrics import Labels, Probabilities
from vcc_jax.tables import Table, column_key, read_table
from vcc_jax.tasks.single_label import SingleLabel
from vcc_jax.tasks.task import Task

log = logging.getLogger(__name__)

T = TypeVar("T")

FILE_NAME = "predictions.csv"
IMAGE_COLUMN = "image_sha256"
_LOG_ODDS = "log_odds_"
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
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)
    log_odds: LogOdds | None = None

    @property
    def task(self) -> Task:
        """Without a positive class, which the file does not record."""
        return SingleLabel(tuple(self.classes))

    @property
    def scores(self) -> LogOdds:
        """What cases are ranked by: the log odds or, for a file without them, numbers in their order."""
        return scores_without_log_odds(self.probabilities) if self.log_odds is None else self.log_odds

    def __len__(self) -> int:
        return len(self.ids)

    @staticmethod
    def concatenate(parts: Sequence["Predictions"]) -> "Predictions":
        """Without the extra columns. The cases are ranked together, so log odds stay only if all have them."""
        log_odds = [part.log_odds for part in parts if part.log_odds is not None]
        return Predictions(
            ids=[case for part in parts for case in part.ids],
            splits=[split for part in parts for split in part.splits],
            patients=[patient for part in parts for patient in part.patients],
            labels=np.concatenate([part.labels for part in parts]),
            probabilities=np.concatenate([part.probabilities for part in parts]),
            classes=parts[0].classes,
            log_odds=np.concatenate(log_odds) if len(log_odds) == len(parts) else None,
        )

    def take(self, rows: Sequence[int]) -> "Predictions":
        def pick(column: Sequence[T]) -> list[T]:
            return [column[row] for row in rows]

        index = np.asarray(rows, int)
        return Predictions(
            ids=pick(self.ids),
            splits=pick(self.splits),
            patients=pick(self.patients),
            labels=self.labels[index],
            probabilities=self.probabilities[index],
            classes=self.classes,
            extra={name: pick(column) for name, column in self.extra.items()},
            log_odds=None if self.log_odds is None else self.log_odds[index],
        )

    def of_split(self, split: str) -> "Predictions":
        return self.take([row for row, name in enumerate(self.splits) if name == split])


def write_predictions(path: Path, predictions: Predictions) -> None:
    """Probabilities keep every digit, so that the file gives the same metrics again."""
    task, classes = predictions.task, predictions.classes
    probabilities = np.asarray(predictions.probabilities, float)
    if taken := [name for name in predictions.extra if _is_reserved(name, classes)]:
        raise ValueError(f"An extra column cannot be called {taken[0]!r}: it would be read as another.")
    columns = [
        predictions.ids,
        predictions.splits,
        predictions.patients,
        [task.name_of(label) for label in predictions.labels],
        [task.name_of(label) for label in task.decide(probabilities)],
        *probabilities.T.tolist(),
        *predictions.extra.values(),
    ]
    header = [*_COLUMNS, *(f"p_{name}" for name in classes), *predictions.extra]
    if predictions.log_odds is not None:
        header += [_LOG_ODDS + name for name in classes]
        columns += predictions.log_odds.T.tolist()
    write_csv(Path(path), header, zip(*columns, strict=True))


def read_predictions(path: Path) -> Predictions:
    """Needs `id`, `label` and a `p_<class>` column for each class; of two classes, one column will do."""
    table = read_table(path, ("id", "label"))
    if not len(table):
        raise UserError(f"{path} has no rows below its header.")
    classes, probabilities = _read_probabilities(table)
    labels = _read_labels(table, classes)
    splits = [split.lower() for split in _optional_text(table, "split")]
    _check_ids(table, splits)
    predictions = Predictions(
        ids=table.text("id"),
        splits=splits,
        patients=_optional_text(table, "patient"),
        labels=labels,
        probabilities=probabilities,
        classes=classes,
        extra={
            column_key(name): table.text(name) for name in table.header if not _is_reserved(name, classes)
        },
        log_odds=_read_log_odds(table, classes, probabilities),
    )
    if "predicted" in table:
        _warn_of_other_decisions(table, predictions)
    return predictions


def _optional_text(table: Table, column: str) -> Sequence[str]:
    return table.text(column) if column in table else [""] * len(table)


def _warn_of_other_decisions(table: Table, predictions: Predictions) -> None:
    task = predictions.task
    pairs = zip(table.text("predicted"), task.decide(predictions.probabilities), strict=True)
    if differing := sum(class_key(written) != class_key(task.name_of(label)) for written, label in pairs):
        log.warning(
            f"{table.path}: `predicted` is not the most probable class in {differing} rows; using that."
        )


def class_key(name: str) -> str:
    """Equal for spellings of one class, such as "No finding" and "no_finding", or "1" and "1.0"."""
    key = column_key(name)
    is_whole_number = key.endswith((".0", ",0")) and key[:-2].lstrip("-").isdigit()
    return key[:-2] if is_whole_number else key


def find_class(name: str, classes: Sequence[str]) -> int | None:
    if name in classes:
        return classes.index(name)
    alike = [index for index, known in enumerate(classes) if class_key(known) == class_key(name)]
    return alike[0] if len(alike) == 1 else None


def _class_of(column: str) -> str:
    return column[2:].strip() if column_key(column).startswith("p_") else ""


def _is_reserved(column: str, classes: Sequence[str]) -> bool:
    is_log_odds = column.startswith(_LOG_ODDS) and column.removeprefix(_LOG_ODDS) in classes
    return column_key(column) in _COLUMNS or bool(_class_of(column)) or is_log_odds


def _numbers(table: Table, place: int) -> np.ndarray:
    """The column is read apart from the others, as two classes may differ only in case."""
    name = table.header[place]
    return replace(table, header=(name,), cells=(table.cells[place],)).numbers(name)


def _read_log_odds(table: Table, classes: Sequence[str], probabilities: Probabilities) -> LogOdds | None:
    names = [_LOG_ODDS + name for name in classes]
    if not set(names) <= set(table.header):
        return None
    log_odds = np.column_stack([_numbers(table, table.header.index(name)) for name in names])
    wrong = (np.abs(special.expit(log_odds) - probabilities) > _ROUNDING).any(1)
    if wrong.any():
        raise UserError(
            f"{table.where(int(wrong.argmax()))}: the {_LOG_ODDS} columns disagree with the p_ columns. "
            f"If you changed the probabilities, delete the {_LOG_ODDS} columns."
        )
    return log_odds


def _read_probabilities(table: Table) -> tuple[list[str], Probabilities]:
    found = [
        (_class_of(name), _numbers(table, place))
        for place, name in enumerate(table.header)
        if _class_of(name)
    ]
    if not found:
        raise UserError(
            f"{table.path} has no probabilities. Add a column p_<class> for each class, "
            f"such as 'p_{table.text('label')[0]}'."
        )
    if len(found) == 1:
        ((name, values),) = found
        found.insert(0, (_other_class(table, name), 1 - values))
    classes = [name for name, _ in found]
    probabilities = np.column_stack([values for _, values in found])
    if len(set(classes)) < len(classes):
        raise UserError(
            f"{table.path} has two columns called 'p_{max(classes, key=classes.count)}'. Keep one."
        )
    outside = ((probabilities < 0) | (probabilities > 1 + 1e-6)).any(1)
    wrong = outside | (np.abs(probabilities.sum(1) - 1) > _ROUNDING * len(classes))
    if wrong.any():
        row = int(wrong.argmax())
        raise UserError(
            f"{table.where(row)}: the p_ columns must lie in 0..1 and add up to 1, but are "
            f"{', '.join(f'{value:g}' for value in probabilities[row, :10])}. Are they logits or percentages?"
        )
    return classes, probabilities


def _other_class(table: Table, name: str) -> str:
    """Of a file with one column of probabilities."""
    spellings = {class_key(label): label for label in table.text("label")}
    others = [label for key, label in spellings.items() if key not in ("", class_key(name))]
    if len(others) != 1:
        raise UserError(f"{table.path} has only the column 'p_{name}'. Add one for each other class.")
    return others[0]


def _read_labels(table: Table, classes: list[str]) -> Labels:
    written = table.text("label")
    indices = {name: find_class(name, classes) for name in dict.fromkeys(written)}
    for name, index in indices.items():
        if index is None:
            raise UserError(
                f"{table.where(written.index(name))}: the label {name!r} has no probability column. "
                f"The classes with one are {', '.join(classes[:40])}."
            )
    return np.array([indices[name] for name in written])


def _check_ids(table: Table, splits: list[str]) -> None:
    first_row: dict[tuple[str, str], int] = {}
    for row, (case, split) in enumerate(zip(table.text("id"), splits, strict=True)):
        if not case:
            raise UserError(f"{table.where(row)}: the id is empty.")
        first = first_row.setdefault((case, split), row)
        if first != row:
            raise UserError(f"{table.where(row)}: the id {case!r} is also on line {table.lines[first]}.")

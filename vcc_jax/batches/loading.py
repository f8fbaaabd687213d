"""A data set's cases as examples, and what a run learns about them before its first step."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.inputs import Arrays, Input
from vcc_jax.cases.labels import negative_classes
from vcc_jax.errors import UserError, suggest
from vcc_jax.records.dataset import Dataset
from vcc_jax.tables import column_key

# For each column that holds words rather than numbers: the words, whose places are their codes.
Categories = Mapping[str, Sequence[str]]


def cells(dataset: Dataset, column: str) -> list[str]:
    """A column of labels.csv, case by case."""
    known = {name for case in dataset.cases for name in case.columns}
    if column_key(column) not in known:
        raise UserError(f"The data has no column {column!r}. {suggest(column, known)}")
    return [case.columns.get(column_key(column), "") for case in dataset.cases]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".") or "nan")
    except ValueError:
        return None


def find_categories(dataset: Dataset, columns: Sequence[str]) -> dict[str, list[str]]:
    words = {name: sorted(set(cells(dataset, name)) - {""}) for name in columns}
    return {name: own for name, own in words.items() if any(_number(word) is None for word in own)}


def columns_fingerprint(dataset: Dataset, columns: Sequence[str]) -> dict[str, str]:
    return {
        f"column {name}": hashlib.sha256(ascii(cells(dataset, name)).encode()).hexdigest()[:16]
        for name in columns
    }


def number_domains(dataset: Dataset) -> Int[np.ndarray, " cases"]:
    """Each training case's domain, from 0. Without a `domain`, a case is a domain of its own."""
    numbers: dict[str | int, int] = {}
    domains = np.zeros(len(dataset), np.int32)
    for index in dataset.indices("train"):
        domains[index] = numbers.setdefault(dataset.cases[index].domain or int(index), len(numbers))
    return domains


def summarise(dataset: Dataset) -> Summary:
    """One pass over the training split's gaze."""
    train = dataset.indices("train")
    total, density = np.zeros((2, *dataset.frame(0).canvas))
    counts = []
    for index in train:
        if dataset.cases[index].has_gaze and (record := dataset[index])["has_gaze"]:
            total += record["gaze"]
            density += record["gaze"] / record["gaze"].sum()
            counts.append(len(record["fixations"]))
    labels = np.bincount([dataset.cases[index].label for index in train], minlength=len(dataset.classes))
    maps, fixated = max(1, len(counts)), [count for count in counts if count] or [0]
    negative = negative_classes(dataset.classes, dataset.positive)
    values = labels, total / maps, density / maps, np.mean(fixated), np.std(fixated), negative
    return Summary(*(np.asarray(value, float) for value in values))  # type: ignore[arg-type]


class CaseExamples:
    """Reads a case and adds its label, domain and columns."""

    def __init__(self, dataset: Dataset, kind: Input, categories: Categories) -> None:
        self.dataset, self.kind = dataset, kind
        self.domains = number_domains(dataset)
        self.longest = max(1, *(len(dataset.fixations(index) or ()) for index in range(len(dataset))))
        self.columns = {}
        for name in kind.columns:
            codes = {word: code for code, word in enumerate(categories.get(name, ()))}
            values = [codes.get(cell) if codes else _number(cell) for cell in cells(dataset, name)]
            self.columns[name] = np.array(values, np.float32)  # None becomes NaN.

    def __call__(self, index: int, rng: np.random.Generator | None = None) -> Arrays:
        return self.kind.example(self.dataset[index], rng) | {
            "label": np.int32(self.dataset.cases[index].label),
            "domain": self.domains[index],
            "columns": {name: values[index] for name, values in self.columns.items()},
        }

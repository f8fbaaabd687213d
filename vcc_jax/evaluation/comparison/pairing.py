"""Puts every method's predictions on the same cases in the same order, or refuses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vcc_jax.data.labels import positive_index
from vcc_jax.data.settings import settle
from vcc_jax.errors import UserError, suggest
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.evaluation.intervals import Units, patient_units
from vcc_jax.evaluation.metrics import Labels, Probabilities
from vcc_jax.evaluation.predictions import find_class

IMAGE_COLUMN = "image_sha256"
_SAME_CASES = "Only runs scored on the same cases can be compared."


@dataclass(frozen=True, eq=False)
class Cases:
    ids: list[str]
    split: str | None
    classes: list[str]
    positive: int | None
    labels: Labels
    units: Units


@dataclass(frozen=True, eq=False)
class Repeat:
    """One prediction for each case: a run's, or those of a seed's folds together."""

    runs: list[ScoredRun]
    probabilities: Probabilities


def pair_up(
    methods: Mapping[str, Sequence[ScoredRun]], positive_class: str | None
) -> tuple[Cases, dict[str, list[Repeat]]]:
    runs = [run for group in methods.values() for run in group]
    pools = {name: _pool_folds(group) for name, group in methods.items()}
    first, *others = (pool for group in pools.values() for pool in group)
    for pool in others:
        _check_same_ids(first, pool)
    ids, classes = _ids(first), list(runs[0].predictions.classes)
    labels, probabilities = zip(*(in_class_order(run, runs[0]) for run in runs), strict=True)
    _check_same_facts(runs, "label", [[classes[label] for label in column] for column in labels])
    _check_same_facts(runs, "image", [run.predictions.extra.get(IMAGE_COLUMN, ()) for run in runs])
    _check_same_facts(runs, "split", [run.predictions.splits for run in runs], by_case=False)

    def in_case_order(pool: list[ScoredRun], columns: Sequence[Any]) -> np.ndarray:
        row_of = {case: row for row, case in enumerate(_ids(pool))}
        joined = np.concatenate([columns[runs.index(run)] for run in pool])
        return joined[[row_of[case] for case in ids]]

    # Another tool's file may not know the patients; the coarsest grouping is the safe one.
    patients = [np.array(run.predictions.patients, object) for run in runs]
    units = min(
        (patient_units(in_case_order(pool, patients), len(ids)) for pool in (first, *others)), key=np.max
    )
    split = next(filter(None, (run.predictions.splits[0] for run in runs)), None)
    positive = _positive(runs, classes, positive_class)
    cases = Cases(ids, split, classes, positive, in_case_order(first, labels), units)
    return cases, {
        name: [Repeat(pool, in_case_order(pool, probabilities)) for pool in group]
        for name, group in pools.items()
    }


def in_class_order(run: ScoredRun, reference: ScoredRun) -> tuple[Labels, Probabilities]:
    """A run's labels and probabilities, with the classes numbered as the reference numbers them."""
    ours, theirs = run.predictions.classes, reference.predictions.classes
    columns = [column for name in theirs if (column := find_class(name, ours)) is not None]
    if len(set(columns)) != len(ours) or len(ours) != len(theirs):
        raise UserError(
            f"{run.path} has the classes {', '.join(ours[:40])}, "
            f"but {reference.path} has {', '.join(theirs[:40])}."
        )
    return np.argsort(columns)[run.predictions.labels], run.predictions.probabilities[:, columns]


def _ids(pool: Sequence[ScoredRun]) -> list[str]:
    return [case for run in pool for case in run.predictions.ids]


def _pool_folds(runs: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    one_run_a_fold = len({run.fold for run in runs}) == len(runs)  # Then each may have its own seed.
    by_seed = defaultdict(list)
    for run in runs:
        by_seed[None if one_run_a_fold else run.seed].append(run)
    pools = []
    for group in by_seed.values():
        ids = _ids(group)
        is_cross_validation = len(set(ids)) == len(ids)
        pools += [group] if is_cross_validation else [[run] for run in group]
    return pools


def _check_same_ids(first: list[ScoredRun], second: list[ScoredRun]) -> None:
    for has, lacks in ((first, second), (second, first)):
        if missing := sorted(set(_ids(has)) - set(_ids(lacks))):
            ours, theirs = (" + ".join(str(run.path) for run in pool) for pool in (has, lacks))
            raise UserError(
                f"{ours} and {theirs} were scored on different cases: {len(missing)} of the former's "
                f"{len(_ids(has))} are not in the latter, such as {missing[0]!r}. {_SAME_CASES}"
            )


def _check_same_facts(
    runs: Sequence[ScoredRun], what: str, columns: Sequence[Sequence[str]], by_case: bool = True
) -> None:
    known: dict[str, tuple[str, ScoredRun]] = {}
    for run, column in zip(runs, columns, strict=True):
        for case, fact in zip(run.predictions.ids, column, strict=False):
            if not fact:
                continue
            earlier, source = known.setdefault(case if by_case else "", (fact, run))
            if fact != earlier:
                subject = f"The {what} of case {case!r}" if by_case else f"The {what}"
                raise UserError(
                    f"{subject} is {earlier!r} in {source.path}, but {fact!r} in {run.path}. {_SAME_CASES}"
                )


def _positive(runs: Sequence[ScoredRun], classes: list[str], chosen: str | None) -> int | None:
    if len(classes) != 2:
        if chosen is not None:
            raise UserError(f"A positive class needs two classes, and these runs have {len(classes)}.")
        return None
    if chosen is not None:
        if (index := find_class(str(chosen), classes)) is None:
            raise UserError(f"Unknown positive class {chosen!r}. {suggest(str(chosen), classes)}")
        return index
    named = {find_class(run.positive_class, classes) for run in runs if run.positive_class is not None}
    if len(named) > 1:
        raise UserError("The runs disagree on which class is positive. Name it with --positive-class.")
    return named.pop() if named else positive_index(classes, settle({}))

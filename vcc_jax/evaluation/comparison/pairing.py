"""Puts every method's predictions on the same cases in the same order, or refuses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vcc_jax.cases.labels import positive_index
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, suggest
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.runs.aliases import align_ids, is_case_alias
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions, find_class
from vcc_jax.scoring.intervals import Units, patient_units
from vcc_jax.scoring.log_odds import LogOdds
from vcc_jax.scoring.metrics import Labels, Probabilities
from vcc_jax.tasks.task import Task

_SAME_CASES = "Only runs scored on the same cases can be compared."
_ALIASES = (
    "A run stores image-... for an id that gives its patient away. "
    "Run `vcc evaluate` on this machine, which then remembers the real ids."
)


@dataclass(frozen=True, eq=False)
class Cases:
    ids: list[str]
    split: str | None
    task: Task
    labels: Labels
    units: Units

    @property
    def patients(self) -> int:
        return int(self.units.max()) + 1


@dataclass(frozen=True, eq=False)
class Repeat:
    """One prediction for each case: a run's, or those of a seed's folds together."""

    runs: list[ScoredRun]
    probabilities: Probabilities
    scores: LogOdds  # What the cases are ranked by.


def with_same_ids(methods: Mapping[str, Sequence[ScoredRun]]) -> dict[str, list[ScoredRun]]:
    """One run may hold an alias of a case's id, and another the id itself."""
    aligned = iter(align_ids([run.predictions for group in methods.values() for run in group]))
    return {
        name: [replace(run, predictions=next(aligned)) for run in group] for name, group in methods.items()
    }


def pair_up(
    methods: Mapping[str, Sequence[ScoredRun]], positive_class: str | None
) -> tuple[Cases, dict[str, list[Repeat]]]:
    runs = [run for group in methods.values() for run in group]
    pools = {name: _pool_folds(group) for name, group in methods.items()}
    first, *others = (pool for group in pools.values() for pool in group)
    for pool in others:
        _check_same_ids(first, pool)
    ordered = {run: in_class_order(run, runs[0]) for run in runs}
    task = runs[0].predictions.task
    _check_same_facts("label", {run: list(map(task.name_of, ordered[run].labels)) for run in runs})
    _check_same_facts("image", {run: run.predictions.extra.get(IMAGE_COLUMN, ()) for run in runs})
    _check_same_facts("split", {run: run.predictions.splits for run in runs}, by_case=False)
    task = replace(task, positive=_positive(runs, task.classes, positive_class))
    ids = _ids(first)

    def joined(pool: list[ScoredRun]) -> Predictions:
        whole = Predictions.concatenate([ordered[run] for run in pool])
        row_of = {case: row for row, case in enumerate(whole.ids)}
        return whole.take([row_of[case] for case in ids])

    of_pool = {tuple(pool): joined(pool) for pool in (first, *others)}
    # Another tool's file may not know the patients; the coarsest grouping is the safe one.
    units = min((patient_units(own.patients, len(ids)) for own in of_pool.values()), key=np.max)
    split = next(filter(None, (run.predictions.splits[0] for run in runs)), None)

    def repeat_of(pool: list[ScoredRun]) -> Repeat:
        own = of_pool[tuple(pool)]
        return Repeat(pool, own.probabilities, own.scores)

    cases = Cases(ids, split, task, of_pool[tuple(first)].labels, units)
    return cases, {name: list(map(repeat_of, group)) for name, group in pools.items()}


def names_of(pool: Sequence[ScoredRun]) -> str:
    return " + ".join(str(run.path) for run in pool)


def in_class_order(run: ScoredRun, reference: ScoredRun) -> Predictions:
    """A run's predictions, with the classes numbered as the reference numbers them."""
    ours, theirs = run.predictions.classes, reference.predictions.classes
    columns = [column for name in theirs if (column := find_class(name, ours)) is not None]
    if len(set(columns)) != len(ours) or len(ours) != len(theirs):
        raise UserError(
            f"{run.path} has the classes {', '.join(ours[:40])}, "
            f"but {reference.path} has {', '.join(theirs[:40])}."
        )
    own = run.predictions
    return replace(
        own,
        labels=np.argsort(columns)[own.labels],
        probabilities=own.probabilities[:, columns],
        classes=theirs,
        log_odds=None if own.log_odds is None else own.log_odds[:, columns],
    )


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
            has_aliases = any(map(is_case_alias, set(_ids(has)) ^ set(_ids(lacks))))
            raise UserError(
                f"{names_of(has)} and {names_of(lacks)} were scored on different cases: {len(missing)} of "
                f"the former's {len(_ids(has))} are not in the latter, such as {missing[0]!r}. "
                + (_ALIASES if has_aliases else _SAME_CASES)
            )


def _check_same_facts(what: str, columns: Mapping[ScoredRun, Sequence[str]], by_case: bool = True) -> None:
    known: dict[str, tuple[str, ScoredRun]] = {}
    for run, column in columns.items():
        for case, fact in zip(run.predictions.ids, column, strict=False):
            if not fact:
                continue
            earlier, source = known.setdefault(case if by_case else "", (fact, run))
            if fact != earlier:
                subject = f"The {what} of case {case!r}" if by_case else f"The {what}"
                raise UserError(
                    f"{subject} is {earlier!r} in {source.path}, but {fact!r} in {run.path}. {_SAME_CASES}"
                )


def _positive(runs: Sequence[ScoredRun], classes: Sequence[str], chosen: str | None) -> int | None:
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
    return named.pop() if named else positive_index(classes, DataConfig())

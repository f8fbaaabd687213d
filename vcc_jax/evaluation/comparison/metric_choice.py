"""Which metrics a comparison has, and where the code of a run's own metric comes from."""

import dataclasses
from collections.abc import Mapping, Sequence

from vcc_jax.configuration.schema import MetricConfig
from vcc_jax.errors import UserError, choose
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.runs.case_values import (
    SHORTCUT_COLUMN,
    read_case_values,
    read_shortcut,
    robust_auc_of,
    shortcut_cells,
    stored_names,
)
from vcc_jax.runs.code import metrics_of
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring.intervals import Units, WeightedMetrics
from vcc_jax.scoring.metrics import lowest_value
from vcc_jax.scoring.own_metrics import ATTENTION_CC, TERM_PREFIX, CaseMeans, OwnMetrics
from vcc_jax.scoring.robust import ROBUST_AUC
from vcc_jax.tasks.task import Task


def runs_defining(metric: str | None, runs: Sequence[ScoredRun]) -> list[ScoredRun]:
    return [run for run in runs if run.source and metric in run.source.record.config["metrics"]]


def _definition(run: ScoredRun, group: str, name: str) -> object:
    """The function and options that decide the value of a run's metric or term."""
    assert run.source is not None
    record = run.source.record
    entry = record.config[group].get(name, {})
    keys = entry.keys() - {"weight", "schedule", "per_example", "higher_is_better"}
    return {key: record.code.get(f"{group}.{name}.{key}", entry[key]) for key in keys}


def _own_metric(metric: str, runs: Sequence[ScoredRun], trust_code: bool) -> dict[str, MetricConfig]:
    """The user's metric of that name, if a run defines it. That run's function scores the others too."""
    if not (defining := runs_defining(metric, runs)):
        return {}
    first = defining[0]
    for other in defining:
        if _definition(other, "metrics", metric) != _definition(first, "metrics", metric):
            raise UserError(
                f"metrics.{metric} is not the same in {first.path} and in {other.path}. "
                "Give the one to use as vcc_jax.compare(..., metrics={name: vcc_jax.metric(function)})."
            )
    assert first.source is not None
    return metrics_of(first.source, [metric], trust_code)


def _why_no_robust_auc(runs: Sequence[ScoredRun]) -> str | None:
    """The reason, or None if all runs say which cases have the shortcut and agree."""
    known: dict[str, tuple[str, ScoredRun]] = {}
    for run in runs:
        if SHORTCUT_COLUMN not in run.predictions.extra:
            return (
                f"{run.path} does not say which cases have the shortcut. Run `vcc evaluate --shortcut COLUMN` "
                f"on it, or give a predictions file a column {SHORTCUT_COLUMN!r} of 1 and 0."
            )
        cells = shortcut_cells(read_shortcut(run.predictions))
        for case, cell in zip(run.predictions.ids, cells, strict=True):
            earlier, source = known.setdefault(case, (cell, run))
            if cell != earlier:
                return f"{source.path} and {run.path} disagree on whether the case {case!r} has the shortcut."
    return None


@dataclasses.dataclass(frozen=True)
class ComparedMetrics:
    task: Task
    chosen: str  # The one whose differences are shown.
    own: Mapping[str, MetricConfig]
    stored: Sequence[str]  # Those that every run has a column of.
    has_shortcut: bool

    @classmethod
    def of(
        cls,
        runs: Sequence[ScoredRun],
        task: Task,
        chosen: str | None,
        given: Mapping[str, MetricConfig],
        trust_code: bool,
    ) -> "ComparedMetrics":
        chosen = chosen or task.default_metric
        own = given if chosen in given else {**given, **_own_metric(chosen, runs, trust_code)}
        held = {run: stored_names(run.predictions) for run in runs}
        stored = [name for name in held[runs[0]] if all(name in names for names in held.values())]
        lacking = [run for run in runs if chosen not in held[run]]
        if lacking and (chosen == ATTENTION_CC or len(lacking) < len(runs)):
            raise UserError(
                f"{lacking[0].path} has no {chosen} for its cases. If the run has that score, "
                "`vcc evaluate` stores it."
            )
        of_runs = [name for run in runs if run.source for name in run.source.record.config["metrics"]]
        choose(dict.fromkeys([*task.metric_names, ROBUST_AUC, *own, *of_runs, *stored]), chosen, "metric")
        obstacle = _why_no_robust_auc(runs)
        if obstacle and chosen == ROBUST_AUC:
            raise UserError(obstacle)
        return cls(task, chosen, own, stored, has_shortcut=obstacle is None)

    def all(self, predictions: Predictions) -> WeightedMetrics:
        values = read_case_values(predictions)
        parts: list[WeightedMetrics] = [
            self.task.metrics(predictions.labels, predictions.probabilities, predictions.scores),
            CaseMeans({name: values[name] for name in self.stored}),
            OwnMetrics(self.own, predictions.labels, predictions.probabilities),
        ]
        if self.has_shortcut:
            parts.append(robust_auc_of(predictions, self.task))
        return lambda weights: {name: draws for part in parts for name, draws in part(weights).items()}

    def lowest(self, metric: str) -> float | None:
        """The lowest value of a metric whose highest is 1. None if its range is unknown."""
        if metric in self.own or metric.startswith(TERM_PREFIX):
            return None
        return -1.0 if metric == ATTENTION_CC else lowest_value(metric)

    def fewest_patients(self, metric: str, predictions: Predictions, units: Units) -> int:
        """The fewest patients that the metric rests on."""
        if metric == ROBUST_AUC:
            return robust_auc_of(predictions, self.task).fewest_patients(units)
        return self.task.rarest_size(predictions.labels, units)

    def notes(self, runs: Sequence[ScoredRun]) -> list[str]:
        if self.chosen == ROBUST_AUC:
            return [
                "For robust AUC, the tests take only positives without the shortcut and negatives with it."
            ]
        if not self.chosen.startswith(TERM_PREFIX):
            return []
        terms = [
            _definition(run, "loss", self.chosen.removeprefix(TERM_PREFIX)) for run in runs if run.source
        ]
        if all(term == terms[0] for term in terms):
            return []
        return [f"The runs differ in the function or options of {self.chosen}, so each is scored by its own."]

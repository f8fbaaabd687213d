"""The difference between two methods, with its interval and tests."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import scipy

from vcc_jax.evaluation.comparison import paired
from vcc_jax.evaluation.comparison.methods import MeasuredMethod
from vcc_jax.evaluation.comparison.metric_choice import ComparedMetrics
from vcc_jax.evaluation.comparison.pairing import Cases
from vcc_jax.evaluation.comparison.results import Pair, Test
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.runs.predictions import Predictions
from vcc_jax.runs.shortcut_column import robust_auc_of
from vcc_jax.scoring.findings import PRESENT, SIDES
from vcc_jax.scoring.intervals import Units, estimate, patient_units, wilson, without_interval
from vcc_jax.scoring.results import Estimate
from vcc_jax.scoring.robust import ROBUST_AUC
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.single_label import SingleLabel
from vcc_jax.tasks.task import Task

RunValues: TypeAlias = Mapping[ScoredRun, dict[str, float | None]]  # Each run's metrics on its own cases.
Pools: TypeAlias = Sequence[Sequence[ScoredRun]]


def compare_pair(
    first: MeasuredMethod,
    second: MeasuredMethod,
    metrics: ComparedMetrics,
    cases: Cases,
    run_values: RunValues,
) -> Pair:
    metric = metrics.chosen
    difference, bootstrap_test = _difference(first, second, metrics, cases)
    delong_test, mcnemar_test = _tests_of_models(first, second, metric, cases)
    return {
        "first": first.name,
        "second": second.name,
        "metric": metric,
        "difference": difference,
        "bootstrap": bootstrap_test,
        "t_test": _t_test(first, second, metric, run_values),
        "delong": delong_test,
        "mcnemar": mcnemar_test,
    }


def _difference(
    first: MeasuredMethod, second: MeasuredMethod, metrics: ComparedMetrics, cases: Cases
) -> tuple[Estimate, Test]:
    metric = metrics.chosen
    lowest = metrics.lowest(metric)
    span = np.inf if lowest is None else 1 - lowest
    ours, theirs = first.values[metric], second.values[metric]
    value = ours.mean() - theirs.mean()
    if np.isnan(value):
        reason = f"{metric} is undefined in a run"
        return without_interval(reason), paired.not_tested(reason)
    matched = _match([repeat.runs for repeat in first.repeats], [repeat.runs for repeat in second.repeats])
    seeds = [ours - theirs[matched]] if matched else [ours, theirs]
    if spread := paired.spread(first.draws[metric] - second.draws[metric], cases.patients, seeds):
        reach = spread.quantile * spread.error
        method = "paired bootstrap over patients"
        if len(ours) > 1 or len(theirs) > 1:
            method += " and seeds"
        t = value / spread.error
        test = paired.outcome(t, 2 * scipy.stats.t.sf(abs(t), spread.freedom))
    else:
        # The methods may still differ on a share of patients too small to have shown among these.
        patients = metrics.fewest_patients(metric, first.repeats[0].predictions, cases.units)
        reach = span * wilson(0, patients)[1]
        method = f"Wilson bound, n = {patients}"
        test = (
            paired.outcome(0, 1) if np.isclose(value, 0) else paired.not_tested("the resamples do not vary")
        )
        if lowest is None:
            return without_interval("the resamples do not vary", float(value)), test
    return estimate(value, (max(-span, value - reach), min(span, value + reach)), method), test


def _t_test(first: MeasuredMethod, second: MeasuredMethod, metric: str, run_values: RunValues) -> Test:
    if matched := _match([[run] for run in first.runs], [[run] for run in second.runs]):
        ours = np.array([run_values[run][metric] for run in first.runs], float)
        theirs = np.array([run_values[run][metric] for run in second.runs], float)
        return paired.paired_t_test(ours, theirs[matched])
    if len(first.runs) == len(second.runs) == 1:
        return paired.not_tested("it needs two seeds or folds")
    return paired.not_tested("the methods do not have the same seeds and folds")


def _tests_of_models(
    first: MeasuredMethod, second: MeasuredMethod, metric: str, cases: Cases
) -> tuple[Test, Test]:
    """DeLong's and McNemar's. Of findings, they test the one that the metric names."""
    task = cases.task
    ours, theirs = ([repeat.predictions for repeat in method.repeats] for method in (first, second))
    units = cases.units
    if metric == ROBUST_AUC:
        contests = robust_auc_of(ours[0], task).contests
        if task.positive is None or not contests:
            reason = "it needs two classes, each with cases whose shortcut misleads"
            return paired.not_tested(reason), paired.not_tested(reason)
        misleading = contests[0].rows.tolist()
        ours, theirs = ([own.take(misleading) for own in repeats] for repeats in (ours, theirs))
        units = patient_units(units[misleading], len(misleading))
    if not isinstance(task, MultiLabel):
        return _delong_test(task, ours, theirs, units), _mcnemar_test(task, ours, theirs, units)
    if (name := metric.removeprefix("auc/")) == metric:
        untested = f"it needs one finding, as with the metric auc/{task.classes[0]}"
        return paired.not_tested(untested), paired.not_tested(untested)
    column = task.classes.index(name)
    rows = np.flatnonzero(~np.isnan(cases.labels[:, column]))
    ours, theirs = ([own.of_finding(column) for own in repeats] for repeats in (ours, theirs))
    task, units = SingleLabel(SIDES, PRESENT), patient_units(cases.units[rows], len(rows))
    return _delong_test(task, ours, theirs, units), _mcnemar_test(task, ours, theirs, units)


def _delong_test(
    task: Task, first: Sequence[Predictions], second: Sequence[Predictions], units: Units
) -> Test:
    if task.positive is None:
        return paired.not_tested("it needs two classes")
    ours, theirs = ([own.scores[:, task.positive] for own in repeats] for repeats in (first, second))
    return paired.delong_test(first[0].labels == task.positive, ours, theirs, units)


def _mcnemar_test(
    task: Task, first: Sequence[Predictions], second: Sequence[Predictions], units: Units
) -> Test:
    ours, theirs = (
        [task.is_correct(own.labels, own.probabilities) for own in repeats] for repeats in (first, second)
    )
    return paired.mcnemar_test(ours, theirs, units)


def _match(first: Pools, second: Pools) -> list[int] | None:
    """For each pool of runs in `first`, where `second` has the same seeds, folds and cases, if all do."""
    ours, theirs = _keys(first), _keys(second)
    return [theirs.index(key) for key in ours] if set(ours) == set(theirs) else None


def _keys(pools: Pools) -> list[Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for pool in pools:
        key = frozenset((run.seed, run.fold, frozenset(run.predictions.ids)) for run in pool)
        seen[key] += 1  # Files without a seed pair in the order given.
        keys.append((key, seen[key]))
    return keys

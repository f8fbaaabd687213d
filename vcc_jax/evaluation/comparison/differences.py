"""The difference between two methods, with its interval and tests."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from scipy import stats

from vcc_jax.evaluation.comparison import paired
from vcc_jax.evaluation.comparison.methods import MeasuredMethod
from vcc_jax.evaluation.comparison.pairing import Cases
from vcc_jax.evaluation.comparison.results import Pair, Test
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.scoring.intervals import estimate, wilson, without_interval
from vcc_jax.scoring.results import Estimate
from vcc_jax.scoring.scores import rarest_class_size

RunValues: TypeAlias = Mapping[ScoredRun, dict[str, float | None]]  # Each run's metrics on its own cases.
Pools: TypeAlias = Sequence[Sequence[ScoredRun]]


def compare_pair(
    first: MeasuredMethod, second: MeasuredMethod, metric: str, cases: Cases, run_values: RunValues
) -> Pair:
    difference, bootstrap_test = _difference(first, second, metric, cases)
    return {
        "first": first.name,
        "second": second.name,
        "metric": metric,
        "difference": difference,
        "bootstrap": bootstrap_test,
        "t_test": _t_test(first, second, metric, run_values),
        "delong": _delong_test(first, second, cases),
        "mcnemar": _mcnemar_test(first, second, cases),
    }


def _difference(
    first: MeasuredMethod, second: MeasuredMethod, metric: str, cases: Cases
) -> tuple[Estimate, Test]:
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
        test = paired.outcome(t, 2 * stats.t.sf(abs(t), spread.freedom))
    else:
        # The methods may still differ on a share of patients too small to have shown among these.
        patients = rarest_class_size(cases.labels, cases.units)
        _, reach = wilson(0, patients)
        method = f"Wilson bound, n = {patients}"
        test = (
            paired.outcome(0, 1) if np.isclose(value, 0) else paired.not_tested("the resamples do not vary")
        )
    return estimate(value, (max(-1, value - reach), min(1, value + reach)), method), test


def _t_test(first: MeasuredMethod, second: MeasuredMethod, metric: str, run_values: RunValues) -> Test:
    if matched := _match([[run] for run in first.runs], [[run] for run in second.runs]):
        ours = np.array([run_values[run][metric] for run in first.runs], float)
        theirs = np.array([run_values[run][metric] for run in second.runs], float)
        return paired.paired_t_test(ours, theirs[matched])
    if len(first.runs) == len(second.runs) == 1:
        return paired.not_tested("it needs two seeds or folds")
    return paired.not_tested("the methods do not have the same seeds and folds")


def _delong_test(first: MeasuredMethod, second: MeasuredMethod, cases: Cases) -> Test:
    positive = cases.task.positive
    if positive is None:
        return paired.not_tested("it needs two classes")
    ours = [repeat.scores[:, positive] for repeat in first.repeats]
    theirs = [repeat.scores[:, positive] for repeat in second.repeats]
    return paired.delong_test(cases.labels == positive, ours, theirs, cases.units)


def _mcnemar_test(first: MeasuredMethod, second: MeasuredMethod, cases: Cases) -> Test:
    ours = [cases.task.is_correct(cases.labels, repeat.probabilities) for repeat in first.repeats]
    theirs = [cases.task.is_correct(cases.labels, repeat.probabilities) for repeat in second.repeats]
    return paired.mcnemar_test(ours, theirs, cases.units)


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

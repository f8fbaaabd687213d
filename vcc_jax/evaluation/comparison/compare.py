"""`compare`: each method's scores over its seeds, and the differences between methods."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import stats
from tqdm import tqdm

from vcc_jax.errors import UserError, choose
from vcc_jax.evaluation.comparison import paired
from vcc_jax.evaluation.comparison.pairing import Cases, Repeat, in_class_order, pair_up, with_same_ids
from vcc_jax.evaluation.comparison.runs import ScoredRun, group_by_method, read_run
from vcc_jax.evaluation.comparison.sources import common_kind, label_of
from vcc_jax.files import local_path
from vcc_jax.scoring.intervals import (
    Draws,
    Estimate,
    bootstrap,
    estimate,
    logit_interval,
    wilson,
    wilson_bound,
    without_interval,
)
from vcc_jax.scoring.metrics import METRICS, Metrics, metric_values
from vcc_jax.scoring.scores import rarest_class_size, score_predictions

TESTS = ("bootstrap", "t_test", "delong", "mcnemar")
MAX_PAIRS = 5000

Paths = Sequence[str | Path]
RunValues = Mapping[ScoredRun, Mapping[str, float | None]]


def compare(
    runs: Paths,
    *,
    groups: Mapping[str, Paths] | None = None,
    metric: str = "auc",
    split: str | None = None,
    baseline: str | None = None,
    positive_class: str | None = None,
) -> dict[str, Any]:
    """Compares evaluated run folders, and other tools' predictions files, on the same cases.

    Runs that differ only in seed or fold are one method; `groups` names further methods and their runs.
    Every two methods are paired, or each with the `baseline`. `split` defaults to test, or to the only one.
    All evaluations must be current and of one kind; "label" says how that differs from the plain one.
    """
    choose(dict.fromkeys(METRICS), metric, "metric")
    methods = group_by_method([read_run(path, split) for path in _listed(runs)])
    for name, group in (groups or {}).items():
        paths = _listed(group)
        if name in methods:
            raise UserError(f"Two methods are called {name!r}. Give the group another name.")
        if not paths or len({path.resolve() for path in paths}) < len(paths):
            raise UserError(f"The group {name!r} needs at least one run, and each run only once.")
        methods[name] = [read_run(path, split) for path in paths]
    if not methods:
        raise UserError("There is nothing to compare. Give run folders or predictions files.")
    return _compare(with_same_ids(methods), metric, baseline, positive_class)


def compare_groups(groups: Mapping[str, Paths], **options: Any) -> dict[str, Any]:
    """`compare` for methods given as {name: runs}, whatever their configs."""
    return compare([], groups=groups, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class _Method:
    name: str
    repeats: list[Repeat]
    values: dict[str, Float[np.ndarray, " repeats"]]
    draws: dict[str, Draws]  # Of the mean over repeats.

    @property
    def runs(self) -> list[ScoredRun]:
        return [run for repeat in self.repeats for run in repeat.runs]


def _listed(paths: Paths) -> list[Path]:
    return [local_path(paths)] if isinstance(paths, str | Path) else list(map(local_path, paths))


def _compare(
    groups: Mapping[str, Sequence[ScoredRun]], metric: str, baseline: str | None, positive_class: str | None
) -> dict[str, Any]:
    kind = common_kind({run.path: run.kind for group in groups.values() for run in group if run.kind})
    cases, repeats = pair_up(groups, positive_class)
    contenders, notes = repeats, []
    if len(repeats) == 1 and baseline not in repeats and len(only := next(iter(repeats.values()))) > 1:
        contenders = {" + ".join(str(run.path) for run in repeat.runs): [repeat] for repeat in only}
        notes.append("There is one method, so the pairs show how its own runs differ.")
    pairs = _choose_pairs(list(contenders), baseline)
    progress = tqdm(repeats.items(), unit="method", disable=None, delay=2, leave=False)
    methods = [_measure(name, group, cases) for name, group in progress]
    measured = methods if contenders is repeats else [_measure(*item, cases) for item in contenders.items()]
    by_name = {method.name: method for method in measured}
    reference = next(iter(groups.values()))[0]
    ordered = {run: in_class_order(run, reference) for group in groups.values() for run in group}
    run_values = {
        run: metric_values(own.labels, own.probabilities, cases.positive, own.scores)
        for run, own in ordered.items()
    }
    results = [_pair(by_name[first], by_name[second], metric, cases, run_values) for first, second in pairs]
    for test in TESTS:
        for result, p in zip(results, paired.holm([result[test]["p"] for result in results]), strict=True):
            result[test]["p_holm"] = p
    if any(len(method.repeats) == 1 for method in methods):
        notes.append("With one seed, an interval covers the choice of patients but not the luck of training.")
    return {
        "n": len(cases.ids),
        "patients": int(cases.units.max()) + 1,
        "split": cases.split,
        "evaluation": None
        if kind is None
        else dataclasses.asdict(kind) | {"overrides": list(kind.overrides)},
        "label": label_of(kind),
        "classes": cases.classes,
        "positive_class": None if cases.positive is None else cases.classes[cases.positive],
        "metric": metric,
        "runs": [_run_row(run, name, run_values) for name, group in groups.items() for run in group],
        "methods": [_method_row(method, cases) for method in methods],
        "pairs": results,
        "notes": notes,
    }


def _choose_pairs(names: list[str], baseline: str | None) -> list[tuple[str, str]]:
    if baseline is not None:
        choose(dict.fromkeys(names), baseline, "baseline")
        return [(name, baseline) for name in names if name != baseline]
    if len(names) * (len(names) - 1) > 2 * MAX_PAIRS:
        raise UserError(f"{len(names)} methods make over {MAX_PAIRS:,} pairs. Name one with --baseline.")
    return list(itertools.combinations(names, 2))


def _measure(name: str, repeats: list[Repeat], cases: Cases) -> _Method:
    scorers = [
        Metrics(cases.labels, repeat.probabilities, cases.positive, repeat.scores) for repeat in repeats
    ]
    plain = [scorer(np.ones((1, len(cases.ids)))) for scorer in scorers]
    resampled = [bootstrap(scorer, cases.units) for scorer in scorers]
    values = {key: np.concatenate([one[key] for one in plain]) for key in METRICS}
    draws = {key: np.mean([one[key] for one in resampled], axis=0) for key in METRICS}
    return _Method(name, repeats, values, draws)


def _run_row(run: ScoredRun, method: str, run_values: RunValues) -> dict[str, Any]:
    return {
        "run": str(run.path),
        "method": method,
        "seed": run.seed,
        "fold": run.fold,
        "pretraining": run.pretraining,
        "n": len(run.predictions),
        "metrics": run_values[run],
    }


def _method_row(method: _Method, cases: Cases) -> dict[str, Any]:
    if len(method.repeats) == 1:
        (only,) = method.repeats
        alone = score_predictions(
            cases.labels, only.probabilities, cases.classes, cases.positive, cases.units, log_odds=only.scores
        )
        metrics = {name: found | {"sd": None} for name, found in alone["metrics"].items()}
    else:
        metrics = {name: _over_seeds(method.values[name], method.draws[name], cases) for name in METRICS}
    return {
        "name": method.name,
        "runs": [str(run.path) for run in method.runs],
        "seeds": len(method.repeats),
        "pretraining": "; ".join(dict.fromkeys(run.pretraining for run in method.runs)),
        "metrics": metrics,
    }


def _over_seeds(values: paired.BySeed, draws: Draws, cases: Cases) -> Estimate:
    if np.isnan(mean := values.mean()):
        return without_interval("it is undefined in a run") | {"sd": None}
    spread = paired.spread(draws, cases.units.max() + 1, [values])
    if spread and 0 < mean < 1:
        bounds = logit_interval(mean, spread.error, spread.quantile)
        result = estimate(mean, bounds, "bootstrap over patients and seeds")
    else:
        result = wilson_bound(mean, rarest_class_size(cases.labels, cases.units))
    return result | {"sd": float(values.std(ddof=1))}


def _pair(
    first: _Method, second: _Method, metric: str, cases: Cases, run_values: RunValues
) -> dict[str, Any]:
    difference, test = _difference(first, second, metric, cases)
    ours, theirs = ([repeat.probabilities for repeat in method.repeats] for method in (first, second))
    delong = paired.not_tested("it needs two classes")
    if (positive := cases.positive) is not None:
        scores = [[repeat.scores[:, positive] for repeat in method.repeats] for method in (first, second)]
        delong = paired.delong_test(cases.labels == positive, scores[0], scores[1], cases.units)
    t_test = paired.not_tested("the methods do not have the same seeds and folds")
    if matched := _match(*([[run] for run in method.runs] for method in (first, second))):
        values = [np.array([run_values[run][metric] for run in one.runs], float) for one in (first, second)]
        t_test = paired.paired_t_test(values[0], values[1][matched])
    elif len(first.runs) == len(second.runs) == 1:
        t_test = paired.not_tested("it needs two seeds or folds")
    return {
        "first": first.name,
        "second": second.name,
        "metric": metric,
        "difference": difference,
        "bootstrap": test,
        "t_test": t_test,
        "delong": delong,
        "mcnemar": paired.mcnemar_test(cases.labels, ours, theirs, cases.units),
    }


def _match(first: Sequence[Sequence[ScoredRun]], second: Sequence[Sequence[ScoredRun]]) -> list[int] | None:
    """For each set of runs in `first`, where `second` has the same seeds, folds and cases, if all do."""

    def keys(pools: Sequence[Sequence[ScoredRun]]) -> list[Hashable]:
        seen: Counter[Hashable] = Counter()
        result: list[Hashable] = []
        for pool in pools:
            key = frozenset((run.seed, run.fold, frozenset(run.predictions.ids)) for run in pool)
            seen[key] += 1  # Files without a seed pair in the order given.
            result.append((key, seen[key]))
        return result

    ours, theirs = keys(first), keys(second)
    return [theirs.index(key) for key in ours] if set(ours) == set(theirs) else None


def _difference(first: _Method, second: _Method, metric: str, cases: Cases) -> tuple[Estimate, paired.Test]:
    ours, theirs = first.values[metric], second.values[metric]
    if np.isnan(value := ours.mean() - theirs.mean()):
        reason = f"{metric} is undefined in a run"
        return without_interval(reason), paired.not_tested(reason)
    matched = _match(*([repeat.runs for repeat in method.repeats] for method in (first, second)))
    seeds = [ours - theirs[matched]] if matched else [ours, theirs]
    if spread := paired.spread(first.draws[metric] - second.draws[metric], cases.units.max() + 1, seeds):
        reach, t = spread.quantile * spread.error, value / spread.error
        method = "paired bootstrap over patients" + (" and seeds" if max(map(len, seeds)) > 1 else "")
        test = paired.outcome(t, 2 * stats.t.sf(abs(t), spread.freedom))
    else:
        # The methods may still differ on a share of patients too small to have shown among these.
        patients = rarest_class_size(cases.labels, cases.units)
        reach, method = wilson(0, patients)[1], f"Wilson bound, n = {patients}"
        test = (
            paired.outcome(0, 1) if np.isclose(value, 0) else paired.not_tested("the resamples do not vary")
        )
    return estimate(value, (max(-1, value - reach), min(1, value + reach)), method), test

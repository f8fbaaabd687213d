"""`compare`: each method's scores over its seeds, and the differences between methods."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tqdm import tqdm

from vcc_jax.configuration.groups import read_group
from vcc_jax.configuration.schema import MetricConfig
from vcc_jax.errors import UserError, choose
from vcc_jax.evaluation.comparison.differences import MeasuredMethod, compare_pair
from vcc_jax.evaluation.comparison.metric_choice import ComparedMetrics
from vcc_jax.evaluation.comparison.paired import holm
from vcc_jax.evaluation.comparison.pairing import common_task, names_of, pair_up, with_same_ids
from vcc_jax.evaluation.comparison.results import TEST_TITLES, Comparison, Pair, RunScores
from vcc_jax.evaluation.comparison.runs import ScoredRun, common_kind, group_by_method, label_of, read_run
from vcc_jax.files import local_path

MAX_PAIRS = 5000

Paths: TypeAlias = Sequence[str | Path]
GivenMetrics: TypeAlias = Mapping[str, MetricConfig | Mapping[str, object]]  # As `vcc_jax.metric` makes them.


def compare(
    runs: Paths,
    *,
    groups: Mapping[str, Paths] | None = None,
    metric: str | None = None,
    split: str | None = None,
    baseline: str | None = None,
    positive_class: str | None = None,
    metrics: GivenMetrics | None = None,
    trust_code: bool = False,
) -> Comparison:
    """Compares evaluated run folders, and other tools' predictions files, on the same cases.

    Runs that differ only in seed or fold are one method; `groups` names further methods and their runs.
    Every two methods are paired, or each with the `baseline`. `split` defaults to test, or to the only one.
    All evaluations must be current and of one kind; "label" says how that differs from the plain one.

    `metric` defaults to the task's main one. It may be "robust_auc", "attention_cc", "loss/<term>", one of
    `metrics`, or a run's own metric, whose code needs `trust_code` unless this user trained the run.
    """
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
    methods = with_same_ids(methods)
    scored = [run for group in methods.values() for run in group]
    task = common_task(scored, metric, positive_class)
    given = {
        name: entry if isinstance(entry, MetricConfig) else read_group(MetricConfig, dict(entry))
        for name, entry in (metrics or {}).items()
    }
    return _compare(methods, ComparedMetrics.of(scored, task, metric, given, trust_code), baseline)


def compare_groups(groups: Mapping[str, Paths], **options: Any) -> Comparison:
    """`compare`, with the same options, for methods given as {name: runs}, whatever their configs."""
    return compare([], groups=groups, **options)


def _listed(paths: Paths) -> list[Path]:
    return [local_path(paths)] if isinstance(paths, str | Path) else list(map(local_path, paths))


def _compare(
    groups: Mapping[str, Sequence[ScoredRun]], metrics: ComparedMetrics, baseline: str | None
) -> Comparison:
    runs = [run for group in groups.values() for run in group]
    kind = common_kind({run.path: run.kind for run in runs if run.kind})
    cases, repeats = pair_up(groups, metrics.task)

    notes = _caveats(groups) + metrics.notes(runs)
    if cases.task.is_ordered and not all(run.predictions.task.is_ordered for run in runs):
        notes.append(
            "Every method here predicts the grade nearest to its expected one, not its most probable."
        )
    first_method = next(iter(repeats.values()))
    own_runs = {}  # A single method has no other to be paired with.
    if len(repeats) == 1 and baseline not in repeats and len(first_method) > 1:
        own_runs = {names_of(repeat.runs): [repeat] for repeat in first_method}
        notes.append("There is one method, so the pairs show how its own runs differ.")
    if any(len(group) == 1 for group in repeats.values()):
        notes.append("With one seed, an interval covers the choice of patients but not the luck of training.")
    paired_names = _choose_pairs(list(own_runs or repeats), baseline)

    progress = tqdm(repeats.items(), unit="method", disable=None, delay=2, leave=False)
    methods = {name: MeasuredMethod.of(name, group, cases, metrics) for name, group in progress}
    measured = {
        name: MeasuredMethod.of(name, group, cases, metrics) for name, group in own_runs.items()
    } or methods
    pairs = [
        compare_pair(measured[first], measured[second], metrics, cases) for first, second in paired_names
    ]
    _correct_p_values(pairs)
    return {
        "n": len(cases.ids),
        "patients": cases.patients,
        "split": cases.split,
        "evaluation": dataclasses.asdict(kind) | {"overrides": list(kind.overrides)} if kind else None,
        "label": label_of(kind),
        "classes": list(cases.task.classes),
        "positive_class": cases.task.positive_class,
        "metric": metrics.chosen,
        "runs": [_run_scores(run, methods[name]) for name, group in groups.items() for run in group],
        "methods": [method.scores(cases, metrics) for method in methods.values()],
        "pairs": pairs,
        "notes": notes,
    }


def _caveats(groups: Mapping[str, Sequence[ScoredRun]]) -> list[str]:
    """Notes on what is made up in the methods' data. One that does not hold for all names its methods."""
    methods: dict[str, list[str]] = {}
    for name, group in groups.items():
        settings = [run.source.record.settings.data for run in group if run.source]
        for caveat in dict.fromkeys(caveat for own in settings for caveat in own.caveats):
            methods.setdefault(caveat, []).append(name)
    return [
        caveat if len(names) == len(groups) else f"{', '.join(names)}: {caveat}"
        for caveat, names in methods.items()
    ]


def _choose_pairs(names: list[str], baseline: str | None) -> list[tuple[str, str]]:
    if baseline is not None:
        choose(dict.fromkeys(names), baseline, "baseline")
        return [(name, baseline) for name in names if name != baseline]
    if math.comb(len(names), 2) > MAX_PAIRS:
        raise UserError(f"{len(names)} methods make over {MAX_PAIRS:,} pairs. Name one with --baseline.")
    return list(itertools.combinations(names, 2))


def _correct_p_values(pairs: Sequence[Pair]) -> None:
    for test in TEST_TITLES:
        corrected = holm([pair[test]["p"] for pair in pairs])
        for pair, p in zip(pairs, corrected, strict=True):
            pair[test] = pair[test] | {"p_holm": p}


def _run_scores(run: ScoredRun, method: MeasuredMethod) -> RunScores:
    return {
        "run": str(run.path),
        "method": method.name,
        "seed": run.seed,
        "fold": run.fold,
        "pretraining": run.pretraining,
        "n": len(run.predictions),
        "metrics": method.of_runs[run],
    }

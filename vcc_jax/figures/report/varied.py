"""A score against each key that runs or trials differ in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from vcc_jax.figures.report.entries import Entry
from vcc_jax.figures.report.plots import against, metric_name
from vcc_jax.sweeps.results import SweepResults


def _series(entries: Sequence[Entry], key: str) -> list[list[Entry]]:
    """Sets of runs that differ in `key` and nothing else, and were scored on the same cases."""
    groups = defaultdict(list)
    for entry in entries:
        rest = dict(entry.experiment.settings)
        if type(rest.pop(key, None)) in (int, float):
            inputs = entry.experiment.inputs
            same = repr(sorted(rest.items())), inputs["code"], inputs["weights"]
            groups[same, tuple(entry.predictions.ids)].append(entry)
    return [own for own in groups.values() if len({entry.experiment.settings[key] for entry in own}) > 1]


def of_runs(entries: Sequence[Entry], metric: str = "accuracy") -> Iterator[tuple[str, Figure]]:
    scored = {
        entry: result
        for entry in entries
        if (result := entry.evaluation) and result["metrics"][metric]["value"] is not None
    }
    for key in sorted({key for entry in scored for key in entry.experiment.settings}):
        is_varied = len({repr(entry.experiment.settings.get(key)) for entry in scored}) > 1
        series = _series(list(scored), key) if is_varied else []
        points = {}
        for number, own in enumerate(series, 1):
            name = own[0].run.record.config["name"]
            points[f"{name} #{number}" if len(series) > 1 else name] = [
                (entry.experiment.settings[key], scored[entry]["metrics"][metric]["value"]) for entry in own
            ]
        if points:
            split = scored[series[0][0]]["split"]
            yield key, against(key, f"{metric_name(metric)} ({split})", points, joined=True)


def of_trials(sweep: SweepResults) -> Iterator[tuple[str, Figure]]:
    """Of the validation score that chose the settings."""
    metric = sweep.deciding_metric
    by_key: dict[str, dict[str, list[tuple[Any, float]]]] = defaultdict(lambda: defaultdict(list))
    for trial in sweep.trials:
        if trial["state"] == "finished" and (score := trial["scores"][metric]) is not None:
            for key, value in trial["values"].items():
                by_key[key][trial["method"]].append((value, score))
    for key, points in by_key.items():
        # In a search no value recurs, and a line through its trials would be noise.
        recurs = all(len({repr(value) for value, _ in own}) < len(own) for own in points.values())
        yield (
            key,
            against(key, f"validation {metric_name(metric)}", points, joined=recurs or len(by_key) == 1),
        )

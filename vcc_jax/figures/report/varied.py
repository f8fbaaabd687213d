"""A score against each key that runs differ in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from vcc_jax.charts.plots import Dot, draw_against, metric_name, new_chart
from vcc_jax.figures.report.entries import Entry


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
    scored, split = {}, None
    for entry in entries:
        if entry.evaluation is None or metric not in entry.evaluation["metrics"]:
            continue
        if (score := entry.evaluation["metrics"][metric]["value"]) is not None:
            scored[entry], split = score, entry.evaluation["split"]  # One report is of one split.
    for key in sorted({key for entry in scored for key in entry.experiment.settings}):
        is_varied = len({repr(entry.experiment.settings.get(key)) for entry in scored}) > 1
        series = _series(list(scored), key) if is_varied else []
        dots = {}
        for number, own in enumerate(series, 1):
            name = own[0].run.record.config["name"]
            label = f"{name} #{number}" if len(series) > 1 else name
            dots[label] = [Dot(entry.experiment.settings[key], scored[entry]) for entry in own]
        if dots:
            figure, axes = new_chart(key, f"{metric_name(metric)} ({split})")
            draw_against(axes, key, dots, joined=True)
            yield key, figure

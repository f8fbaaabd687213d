"""A sweep's figures."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from vcc_jax.configuration.keys import show_value
from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.sweeps.results import SweepResults
from vcc_jax.sweeps.selection import Outcome

COLUMNS = 4


def draw_plots(results: SweepResults, outcomes: Sequence[Outcome], folder: Path) -> dict[str, Path]:
    """PNG files, by caption."""
    files = {}
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figures = {
            "test": ("Test scores with 95% intervals; each cross is one run", _test_scores(results)),
            "curves": ("Validation score of the chosen runs during training", _curves(results)),
        }
        if any(outcome.values for outcome in outcomes):
            caption = "Mean validation score of each finished setting; stars were chosen"
            figures["settings"] = caption, _settings(results, outcomes)
        for name, (caption, figure) in figures.items():
            figure.suptitle(caption, fontsize="medium", wrap=True)
            figure.savefig(content := io.BytesIO(), format="png", dpi=130)
            write_atomically(folder / f"{name}.png", content.getvalue())
            files[caption] = folder / f"{name}.png"
    return files


def _panels(count: int) -> tuple[Figure, list[Any]]:
    rows, columns = math.ceil(count / COLUMNS), min(count, COLUMNS)
    figure = Figure(figsize=(max(6, 3.2 * columns), 2.6 * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _test_scores(results: SweepResults) -> Figure:
    assert results.comparison is not None
    methods = results.comparison["methods"]
    places = {method["name"]: place for place, method in enumerate(methods)}
    figure = Figure(figsize=(9, 1.4 + 0.35 * len(methods)), layout="constrained")
    for axis, metric in zip(figure.subplots(1, 2, sharey=True), ("auc", "accuracy"), strict=True):
        for place, method in enumerate(methods):
            if (found := method["metrics"][metric])["value"] is not None:
                axis.plot([found["low"], found["high"]], [place, place], color="C0")
                axis.plot(found["value"], place, "o", color="C0")
        runs = [run for run in results.comparison["runs"] if run["metrics"][metric] is not None]
        heights = [places[run["method"]] + 0.25 for run in runs]
        axis.plot([run["metrics"][metric] for run in runs], heights, "x", color="0.4", markersize=4)
        if printed := [row for row in results.published if row["metric"] == metric]:
            heights = [places[row["method"]] for row in printed]
            axis.plot([row["published"] for row in printed], heights, "D", color="C1", label="published")
            axis.legend()
        axis.set(xlabel=f"test {metric}", ylim=(len(methods) - 0.4, -0.6))
        axis.set_yticks(range(len(methods)), list(places))
        axis.grid(axis="x", alpha=0.3)
    return figure


def _curves(results: SweepResults) -> Figure:
    figure, axes = _panels(len(results.chosen))
    key = f"validation/{results.deciding_metric}"
    for axis, (name, paths) in zip(axes, results.runs.items(), strict=True):
        for path in paths:
            lines = [line for line in Run(path).metrics() if line.get(key) is not None]
            axis.plot([line["epoch"] for line in lines], [line[key] for line in lines], ".-", markersize=3)
        axis.set_title(name, fontsize="medium")
        axis.set_xlabel("epoch")
    figure.supylabel(f"validation {results.deciding_metric}", fontsize="medium")
    return figure


def _settings(results: SweepResults, outcomes: Sequence[Outcome]) -> Figure:
    by_key = defaultdict(list)
    for outcome in outcomes:
        for key in outcome.values:
            by_key[key].append(outcome)
    figure, axes = _panels(len(by_key))
    colours = {name: f"C{place}" for place, name in enumerate(results.chosen)}
    handles, metric = {}, results.deciding_metric
    for axis, (key, own) in zip(axes, by_key.items(), strict=True):
        values = [outcome.values[key] for outcome in own]
        is_numeric = all(type(value) in (int, float) for value in values)
        if is_numeric and 0 < 20 * min(values) <= max(values):
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter("{x:g}")
            axis.xaxis.set_minor_formatter("")
        elif is_numeric:
            axis.locator_params(axis="x", nbins=4)
        place = (lambda value: value) if is_numeric else show_value
        for name, chosen in results.chosen.items():
            if mine := [outcome for outcome in own if outcome.trials[0].method == name]:
                x, y = [place(one.values[key]) for one in mine], [one.scores[metric] for one in mine]
                (handles[name],) = axis.plot(x, y, "o", color=colours[name], alpha=0.5, markersize=4)
                best = [place(chosen["values"][key])], [chosen["validation"][metric]]
                axis.plot(*best, "*", color=colours[name], markersize=13, markeredgecolor="black")
        axis.set_xlabel(key)
    if len(handles) > 1:
        figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=COLUMNS)
    figure.supylabel(f"validation {results.deciding_metric}", fontsize="medium")
    return figure

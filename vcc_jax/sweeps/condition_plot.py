"""The one figure of a study with conditions: a row of two charts for each."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vcc_jax.charts import plots
from vcc_jax.charts.style import wrapped
from vcc_jax.evaluation.comparison.results import Comparison
from vcc_jax.scoring.results import Estimate

CONDITIONS_CAPTION = "Test scores and paired differences, with 95% intervals; each cross is one run"
_ROW, _MARGINS = 0.24, 0.75  # In inches: for each method, and for a chart's title and labels.


def _draw_estimate(axes: Axes, found: Estimate, place: int, colour: str) -> None:
    value, low, high = np.array([found["value"], found["low"], found["high"]], float)  # Undefined is NaN.
    axes.plot([low, high], [place, place], color=colour)
    axes.plot(value, place, "o", color=colour, markersize=4)


def by_condition(conditions: Mapping[str, Comparison], baseline: str | None) -> Figure:
    methods = list(dict.fromkeys(row["name"] for own in conditions.values() for row in own["methods"]))
    height = len(conditions) * (_ROW * len(methods) + _MARGINS)
    figure = Figure((2.5 * plots.WIDTH, height), layout="constrained")
    grid = figure.subplots(len(conditions), 2, sharey=True, squeeze=False)
    for (name, comparison), (scores, gaps) in zip(conditions.items(), grid, strict=True):
        metric, label = comparison["metric"], plots.metric_name(comparison["metric"])
        for row in comparison["methods"]:
            place = methods.index(row["name"])
            _draw_estimate(scores, row["metrics"][metric], place, plots.colour(place))
        for run in comparison["runs"]:
            value = np.array(run["metrics"][metric], float)
            scores.plot(value, methods.index(run["method"]) + 0.3, "x", color="0.4", markersize=3)

        pairs = [pair for pair in comparison["pairs"] if pair["second"] == baseline]
        for pair in pairs:
            place = methods.index(pair["first"])
            _draw_estimate(gaps, pair["difference"], place, plots.colour(place))
        gaps.axvline(0, color="black", linewidth=0.8)
        gaps.set_xlabel(f"{label} minus that of {wrapped(baseline or '', 30, 1)}")
        gaps.set_visible(bool(pairs))

        scores.set_title(wrapped(name, 50, 1), loc="left", fontweight="bold")
        scores.set_xlabel(f"test {label}")
        scores.set_yticks(range(len(methods)), [wrapped(method, 24, 2) for method in methods])
        scores.set_ylim(len(methods) - 0.3, -0.7)
        for axes in (scores, gaps):
            axes.grid(axis="x", alpha=0.3)
    figure.suptitle(CONDITIONS_CAPTION, fontsize=8)
    return figure

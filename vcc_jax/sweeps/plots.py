"""A sweep's charts. Its report shows the same ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vcc_jax.charts import plots
from vcc_jax.charts.style import styled, to_png, wrapped
from vcc_jax.configuration.keys import show_value
from vcc_jax.evaluation.comparison.results import Comparison
from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.scoring.results import Estimate
from vcc_jax.sweeps.results import SweepResults
from vcc_jax.sweeps.store import without_folders

CONDITIONS_CAPTION = "Test scores and paired differences, with 95% intervals; each cross is one run"
_CONDITION_ROW, _MARGINS = 0.24, 0.75  # In inches: for each method, and for a chart's title and labels.


def _draw_estimate(axes: Axes, found: Estimate, place: int, colour: str) -> None:
    value, low, high = np.array([found["value"], found["low"], found["high"]], float)  # Undefined is NaN.
    axes.plot([low, high], [place, place], color=colour)
    axes.plot(value, place, "o", color=colour, markersize=4)


def by_condition(conditions: Mapping[str, Comparison], baseline: str | None) -> Figure:
    methods = list(dict.fromkeys(row["name"] for own in conditions.values() for row in own["methods"]))
    height = len(conditions) * (_CONDITION_ROW * len(methods) + _MARGINS)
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


TEST_CAPTION = "Test scores with 95% intervals; each cross is one run"
_DPI = 200
_ROW = 0.28  # In inches, for each method.


def draw_plots(results: SweepResults, folder: Path) -> dict[str, Path]:
    """Writes PNG files, and returns them by caption."""
    if results.conditions:
        path = folder / "conditions.png"
        with styled():
            write_atomically(path, to_png(by_condition(results.conditions, results.baseline), _DPI))
        return {CONDITIONS_CAPTION: path}
    files = {}
    with styled():
        figures = {
            "test": (TEST_CAPTION, scores_on_test(results, tested_metrics(results))),
            "curves": ("Validation score of the chosen runs: mean and standard deviation", _curves(results)),
        }
        if keys := varied_keys(results):
            caption = "Validation score of each finished trial; stars were chosen"
            figures["settings"] = caption, trials_against(results, keys)
        for name, (caption, figure) in figures.items():
            figure.axes[0].set_title(caption, loc="left", pad=8)
            files[caption] = folder / f"{name}.png"
            write_atomically(files[caption], to_png(figure, _DPI))
    return files


def tested_metrics(results: SweepResults) -> list[str]:
    assert results.comparison is not None
    return list(dict.fromkeys([results.comparison["metric"], "auc", "accuracy"]))


def scores_on_test(results: SweepResults, metrics: Sequence[str]) -> Figure:
    """Side by side for each metric: the methods' scores, against the baseline and any published figure."""
    assert results.comparison is not None
    methods, runs = results.comparison["methods"], results.comparison["runs"]
    published = results.published_figures()
    figure = Figure((plots.WIDTH, _ROW * (len(methods) + 1)))
    for column, metric in enumerate(metrics):
        legend: dict[str, Artist] = {}
        axes = figure.add_axes((1.12 * column, 0, 1, 1), xlabel=f"test {plots.metric_name(metric)}")
        for place, method in enumerate(methods):
            name, found = method["name"], method["metrics"][metric]
            if found["value"] is not None:
                interval = np.array([found["low"], found["high"]], float)  # What is undefined becomes NaN.
                axes.plot(interval, [place, place], color=plots.colour(place))
                axes.plot(found["value"], place, "o", color=plots.colour(place), markersize=4)
                if name == results.baseline:
                    legend["baseline"] = axes.axvline(found["value"], c=plots.colour(place), ls="--", lw=0.8)
            scores = np.array([run["metrics"][metric] for run in runs if run["method"] == name], float)
            axes.plot(scores, [place + 0.3] * len(scores), "x", color="0.4", markersize=3)
            if (name, metric) in published:
                (legend["published"],) = axes.plot(
                    published[name, metric], place, "D", mfc="none", mec="black", ms=4
                )
        names = [wrapped(method["name"], 22, 2) if column == 0 else "" for method in methods]
        axes.set_yticks(range(len(methods)), names)
        axes.set_ylim(len(methods) - 0.3, -0.7)
        axes.grid(axis="x", alpha=0.3)
        if legend:
            plots.add_legend(axes, list(legend.values()), legend)
    return figure


def _curves(results: SweepResults) -> Figure:
    metric = results.deciding_metric
    curves = {
        method: [plots.logged_curve(Run(path).metrics(), f"validation/{metric}") for path in paths]
        for method, paths in results.runs.items()
    }
    return plots.validation(curves, metric)


def varied_keys(results: SweepResults) -> list[str]:
    return list(dict.fromkeys(key for trial, _ in results.scored_trials() for key in trial["values"]))


def _shown(value: object) -> object:
    return value if type(value) in (int, float) else without_folders(show_value(value))


def _baseline(results: SweepResults) -> plots.Baseline | None:
    """The validation scores of its chosen trials or, until the sweep has ended, of all its finished ones."""
    if (method := results.baseline) is None:
        return None
    scores = [
        score
        for trial, score in results.scored_trials()
        if trial["method"] == method
        and (method not in results.chosen or trial["name"] in results.chosen[method]["trials"])
    ]
    return plots.Baseline(method, scores) if scores else None


def trials_against(results: SweepResults, keys: Sequence[str]) -> Figure:
    """For each key, side by side: the validation score that chose the settings."""
    scored, label = results.scored_trials(), f"validation {plots.metric_name(results.deciding_metric)}"
    chosen = {name for choice in results.chosen.values() for name in choice["trials"]}
    # Methods keep the colours that they have in the other charts.
    methods = dict.fromkeys([*results.chosen, *(trial["method"] for trial, _ in scored)])
    has_one_key = len(varied_keys(results)) == 1
    figure = Figure((plots.WIDTH, plots.HEIGHT))
    for column, key in enumerate(keys):
        dots: dict[str, list[plots.Dot]] = {method: [] for method in methods}
        for trial, score in scored:
            if key in trial["values"]:
                dots[trial["method"]].append(
                    plots.Dot(_shown(trial["values"][key]), score, trial["name"] in chosen)
                )
        # In a search no value recurs, and a line through its trials would be noise.
        recurs = all(len({repr(dot.value) for dot in own}) < len(own) for own in dots.values() if own)
        axes = figure.add_axes((1.25 * column, 0, 1, 1), ylabel=label)
        plots.draw_against(axes, key, dots, joined=recurs or has_one_key, baseline=_baseline(results))
    return figure

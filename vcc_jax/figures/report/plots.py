"""The plots of a report's runs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vcc_jax.charts import plots as charts
from vcc_jax.charts.plots import Curve, Curves
from vcc_jax.charts.style import wrapped
from vcc_jax.evaluation.curves import calibration_curve, roc_curve
from vcc_jax.evaluation.display import format_number
from vcc_jax.figures.report.entries import Entry

MAX_CLASSES = 30  # With more, a confusion matrix has no room for names and counts.
_LETTERS_PER_INCH = 13


def _unit_square(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """A chart of one share against another, with its diagonal."""
    figure, axes = charts.new_chart(xlabel, ylabel, height=charts.WIDTH)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([0, 1], [0, 1], color="0.7", linewidth=0.7, linestyle=":", zorder=0)
    return figure, axes


def _by_method(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """With the methods that are not evaluated too, so that each has one colour in every plot."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.method].append(entry)
    return groups


def _class_rocs(entry: Entry) -> dict[str, Curve]:
    if entry.evaluation is None:
        return {}
    own, positive = entry.predictions, entry.evaluation["positive_class"]
    classes = entry.evaluation["classes"]
    found = {
        name: roc_curve(own.labels == index, own.scores[:, index])
        for index, name in enumerate(classes)
        if positive in (None, name)
    }
    return {
        name: (one["false_positive_rate"], one["true_positive_rate"]) for name, one in found.items() if one
    }


def mean_roc(curves: Sequence[Curve]) -> Curve:
    """The mean height, before and after each step, so that its area is the mean of the areas."""
    if len(curves) == 1:
        return curves[0]
    corners = np.unique(np.concatenate([x for x, _ in curves]))
    places = np.column_stack([corners - 1e-12, corners + 1e-12]).ravel()
    return places.tolist(), np.mean([np.interp(places, x, y) for x, y in curves], 0).tolist()


def _roc_figure(curves: Curves) -> Figure | None:
    if not any(curves.values()):
        return None
    figure, axes = _unit_square("1 - specificity", "sensitivity")
    areas = {name: [np.trapezoid(y, x) for x, y in own] for name, own in curves.items() if own}
    notes = {name: f", AUC {format_number(float(np.mean(own)))}" for name, own in areas.items()}
    charts.draw_curves(axes, curves, notes)
    return figure


def roc(entries: Sequence[Entry]) -> Figure | None:
    return _roc_figure(
        {
            method: [mean_roc(list(curves.values())) for curves in map(_class_rocs, own) if curves]
            for method, own in _by_method(entries).items()
        }
    )


def class_roc(entry: Entry) -> Figure | None:
    curves = _class_rocs(entry)
    if not 1 < len(curves) <= MAX_CLASSES:
        return None
    return _roc_figure({name: [one] for name, one in curves.items()})


def calibration(entries: Sequence[Entry]) -> Figure | None:
    if not any(entry.evaluation for entry in entries):
        return None
    figure, axes = _unit_square("stated probability", "share that came true")
    curves: dict[str, list[Curve]] = {}
    for place, (method, own) in enumerate(_by_method(entries).items()):
        curves[method] = []
        for entry in (entry for entry in own if entry.evaluation):
            scored = entry.predictions
            bins = calibration_curve(scored.labels, scored.probabilities, entry.run.record.positive)
            curves[method].append((bins["predicted"], bins["observed"]))
            areas = 3 + 120 * np.divide(bins["count"], len(scored))
            axes.scatter(*curves[method][-1], areas, charts.colour(place), linewidths=0, clip_on=False)
    charts.draw_curves(axes, curves)
    return figure


def validation(entries: Sequence[Entry], metric: str) -> Figure | None:
    curves = {}
    for method, own in _by_method(entries).items():
        logged = [charts.logged_curve(entry.log, f"validation/{metric}") for entry in own]
        curves[method] = [(epochs, values) for epochs, values in logged if epochs]
    return charts.validation(curves, metric) if any(curves.values()) else None


def losses(entry: Entry) -> Figure | None:
    keys = sorted({key for line in entry.log for key in line if key.partition("/")[0] == "loss"})
    if not keys:
        return None
    figure, axes = charts.new_chart("epoch", "training loss", width=3.2)
    curves = {key.partition("/")[2] or "weighted sum": [charts.logged_curve(entry.log, key)] for key in keys}
    charts.draw_curves(axes, curves, marker="." if len(entry.log) < 30 else "")
    return figure


def confusion(entry: Entry) -> Figure | None:
    if entry.evaluation is None or len(classes := entry.evaluation["classes"]) > MAX_CLASSES:
        return None
    counts = np.array(entry.evaluation["confusion_matrix"])
    side = max(1.8, 0.36 * len(classes))
    figure, axes = charts.new_chart("predicted", "true", side, side)
    charts.draw_cells(axes, counts / np.maximum(counts.sum(1, keepdims=True), 1), counts, size=8)
    centres, names = np.arange(len(classes)) + 0.5, [wrapped(name, 20, 2) for name in classes]
    is_crowded = max(map(len, names)) * len(classes) > _LETTERS_PER_INCH * side
    axes.set_xticks(centres, names, rotation=45 if is_crowded else 0, ha="right" if is_crowded else "center")
    axes.set_yticks(centres, names)
    return figure

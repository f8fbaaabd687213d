"""The plots of a report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vcc_jax.charts.style import COLOURS, wrapped
from vcc_jax.configuration.keys import show_value
from vcc_jax.evaluation.curves import calibration_curve, roc_curve
from vcc_jax.evaluation.display import format_number
from vcc_jax.figures.report.entries import Entry
from vcc_jax.sweeps.portable import without_folders

MAX_CLASSES = 30  # With more, a confusion matrix has no room for names and counts.
_DASHES = ("-", "--", "-.", ":")
_CHANCE: dict[str, Any] = {"color": "0.7", "linewidth": 0.7, "linestyle": ":", "zorder": 0}
_SHARES = (-0.02, 1.02)

Curve = tuple[Sequence[float], Sequence[float]]
Points = Mapping[str, Sequence[tuple[Any, float]]]  # By method: a key's value, and a run's score.


def metric_name(metric: str) -> str:
    return "AUC" if metric == "auc" else metric


def _axes(width: float = 2.7, height: float = 2.7, **settings: Any) -> tuple[Figure, Axes]:
    """Sizes are in inches, without the labels."""
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(**settings)
    return figure, axes


def _look(place: int) -> dict[str, Any]:
    return {
        "color": COLOURS[place % len(COLOURS)],
        "linestyle": _DASHES[place // len(COLOURS) % len(_DASHES)],
    }


def _legend(axes: Axes, handles: Sequence[Any], labels: Iterable[str]) -> None:
    axes.legend(
        handles, list(labels), loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0, fontsize=7
    )


def _draw(
    axes: Axes, curves: Mapping[str, Sequence[Curve]], notes: Mapping[str, str] | None = None, **style: Any
) -> None:
    """Curves under one name look alike, and have one line in the legend."""
    handles, labels = [], []
    for place, (name, own) in enumerate(curves.items()):
        thin: dict[str, Any] = {"linewidth": 0.8, "alpha": 0.8} if len(own) > 1 else {}
        if lines := [axes.plot(*curve, **_look(place) | thin | style)[0] for curve in own]:
            handles.append(lines[0])
            labels.append(wrapped(name, 36, 2) + (notes or {}).get(name, ""))
    _legend(axes, handles, labels)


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


def _roc_figure(curves: Mapping[str, Sequence[Curve]]) -> Figure | None:
    if not any(curves.values()):
        return None
    figure, axes = _axes(xlabel="1 - specificity", ylabel="sensitivity", xlim=_SHARES, ylim=_SHARES)
    axes.plot([0, 1], [0, 1], **_CHANCE)
    areas = {name: [np.trapezoid(y, x) for x, y in own] for name, own in curves.items() if own}
    _draw(axes, curves, {name: f", AUC {format_number(float(np.mean(own)))}" for name, own in areas.items()})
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
    return (
        _roc_figure({name: [one] for name, one in curves.items()}) if 1 < len(curves) <= MAX_CLASSES else None
    )


def calibration(entries: Sequence[Entry]) -> Figure | None:
    if not any(entry.evaluation for entry in entries):
        return None
    figure, axes = _axes(
        xlabel="stated probability", ylabel="share that came true", xlim=_SHARES, ylim=_SHARES
    )
    axes.plot([0, 1], [0, 1], **_CHANCE)
    curves: dict[str, list[Curve]] = {}
    for place, (method, own) in enumerate(_by_method(entries).items()):
        curves[method] = []
        for entry in (entry for entry in own if entry.evaluation):
            scored = entry.predictions
            bins = calibration_curve(scored.labels, scored.probabilities, entry.run.record.positive)
            curves[method].append((bins["predicted"], bins["observed"]))
            areas = 3 + 120 * np.divide(bins["count"], len(scored))
            axes.scatter(*curves[method][-1], areas, _look(place)["color"], linewidths=0, clip_on=False)
    _draw(axes, curves, linewidth=0.7)
    return figure


def validation(entries: Sequence[Entry], metric: str) -> Figure | None:
    curves = {
        method: [curve for entry in own if (curve := entry.curve(f"validation/{metric}"))[0]]
        for method, own in _by_method(entries).items()
    }
    if not any(curves.values()):
        return None
    figure, axes = _axes(height=2.1, xlabel="epoch", ylabel=f"validation {metric_name(metric)}")
    _draw(axes, curves, marker=".", markersize=3)
    return figure


def losses(entry: Entry) -> Figure | None:
    keys = sorted({key for line in entry.log for key in line if key.partition("/")[0] == "loss"})
    if not keys:
        return None
    figure, axes = _axes(3.2, 2.1, xlabel="epoch", ylabel="training loss")
    curves = {key.partition("/")[2] or "weighted sum": [entry.curve(key)] for key in keys}
    _draw(axes, curves, marker="." if len(entry.log) < 30 else "", markersize=3)
    return figure


def confusion(entry: Entry) -> Figure | None:
    if entry.evaluation is None or len(classes := entry.evaluation["classes"]) > MAX_CLASSES:
        return None
    counts = np.array(entry.evaluation["confusion_matrix"])
    shares, side = counts / np.maximum(counts.sum(1, keepdims=True), 1), max(1.8, 0.36 * len(classes))
    figure, axes = _axes(side, side, xlabel="predicted", ylabel="true")
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour)
    centres, names = np.arange(len(classes)) + 0.5, [wrapped(name, 20, 2) for name in classes]
    is_crowded = max(map(len, names)) * len(classes) > 13 * side
    axes.set_xticks(centres, names, rotation=45 * is_crowded, ha="right" if is_crowded else "center")
    axes.set_yticks(centres, names)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def against(key: str, score: str, points: Points, joined: bool) -> Figure:
    """A dot for each run. If `joined`, a line runs through each method's mean at each value."""
    figure, axes = _axes(height=2.1, xlabel=wrapped(key, 45), ylabel=score)
    values = [value for own in points.values() for value, _ in own]
    is_numeric = all(type(value) in (int, float) for value in values)
    handles = []
    for place, own in enumerate(points.values()):
        x = np.array([v if is_numeric else wrapped(without_folders(show_value(v)), 14) for v, _ in own])
        y, look = np.array([value for _, value in own]), _look(place)
        handles += axes.plot(x, y, "o", color=look["color"], markersize=3.5, alpha=0.6)
        if joined and is_numeric:
            axes.plot(np.unique(x), [y[x == value].mean() for value in np.unique(x)], **look)
    if is_numeric and 0 < 20 * min(values) <= max(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    elif is_numeric:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=all(type(value) is int for value in values)))
    _legend(axes, handles, (wrapped(name, 36, 2) for name in points))
    return figure

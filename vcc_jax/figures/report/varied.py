"""Accuracy against each key that runs or trials differ in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from vcc_jax.figures.report.entries import Entry
from vcc_jax.figures.report.plots import against
from vcc_jax.sweeps.results import SweepResults

_REPEATS = ("name", "file", "seed", "fold")  # Runs that differ in these are still one setting.


def _series(entries: Sequence[Entry], key: str) -> list[list[Entry]]:
    """Sets of runs that differ in `key` and nothing else, and were scored on the same cases."""
    groups = defaultdict(list)
    for entry in entries:
        rest = {name: value for name, value in entry.settings.items() if name.split(".")[-1] not in _REPEATS}
        if type(rest.pop(key, None)) in (int, float):
            groups[repr(sorted(rest.items())), tuple(entry.predictions.ids)].append(entry)
    return [own for own in groups.values() if len({entry.settings[key] for entry in own}) > 1]


def of_runs(entries: Sequence[Entry]) -> Iterator[tuple[str, Figure]]:
    scored = {entry: entry.evaluation for entry in entries if entry.evaluation}
    for key in sorted({key for entry in scored for key in entry.settings}):
        is_varied = len({repr(entry.settings.get(key)) for entry in scored}) > 1
        series = _series(list(scored), key) if is_varied else []
        points = {
            f"{own[0].settings['name']}{f' #{number}' * (len(series) > 1)}": [
                (entry.settings[key], scored[entry]["metrics"]["accuracy"]["value"]) for entry in own
            ]
            for number, own in enumerate(series, 1)
        }
        if points:
            splits = "/".join(sorted({scored[own[0]]["split"] for own in series}))
            yield key, against(key, f"accuracy ({splits})", points, joined=True)


def of_trials(sweep: SweepResults) -> Iterator[tuple[str, Figure]]:
    by_key: dict[str, dict[str, list[tuple[Any, float]]]] = defaultdict(lambda: defaultdict(list))
    for trial in sweep.trials:
        for key, value in trial["values"].items() if trial["state"] == "finished" else ():
            by_key[key][trial["method"]].append((value, trial["scores"]["accuracy"]))
    for key, points in by_key.items():
        # In a search no value recurs, and a line through its trials would be noise.
        recurs = all(len({repr(value) for value, _ in own}) < len(own) for own in points.values())
        yield key, against(key, "validation accuracy", points, joined=recurs or len(by_key) == 1)

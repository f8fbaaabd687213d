"""Reads a sweep folder, finished or not, without JAX."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TypedDict

from vcc_jax.configuration.keys import show_value
from vcc_jax.errors import choose
from vcc_jax.evaluation.comparison.formats import STYLES, Rows, format_comparison
from vcc_jax.evaluation.comparison.results import Comparison
from vcc_jax.evaluation.display import format_number
from vcc_jax.files import local_path
from vcc_jax.runs.formats import read_stored, reading, write_stored
from vcc_jax.sweeps.folder import Folder, count_states
from vcc_jax.sweeps.portable import portable, without_folders
from vcc_jax.sweeps.selection import Choice
from vcc_jax.sweeps.trials import TrialRow

MAX_FAILURES_SHOWN = 5
_ADVICE = "The sweep's command writes it again, and repeats no trial."


def show_setting(values: Mapping[str, object]) -> str:
    """As `key=value` words, rounded for reading. trials.csv has every digit."""
    return " ".join(
        f"{key}={f'{value:.4g}' if isinstance(value, float) else show_value(value)}"
        for key, value in values.items()
    )


class PublishedFigure(TypedDict):
    method: str
    metric: str
    ours: float | None
    published: float


@dataclasses.dataclass
class SweepResults:
    path: Path
    name: str
    description: str
    metric: str  # The validation score that chose the settings.
    trials: list[TrialRow]
    baseline: str | None = None  # The study's.
    # The rest is empty until the sweep has ended.
    chosen: dict[str, Choice] = dataclasses.field(default_factory=dict)  # By method.
    comparison: Comparison | None = None  # What `compare` returns for the chosen runs, on test.
    published: list[PublishedFigure] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    plots: dict[str, Path] = dataclasses.field(default_factory=dict)  # PNG files, by caption.
    # If the study has conditions, the paired tests are here, by condition, and not in `comparison`.
    conditions: dict[str, Comparison] = dataclasses.field(default_factory=dict)
    verdict: list[str] = dataclasses.field(default_factory=list)

    @property
    def runs(self) -> dict[str, list[Path]]:
        """Each method's chosen run folders, which have been scored on test."""
        folder = Folder(self.path)
        return {name: [folder.runs / trial for trial in own["trials"]] for name, own in self.chosen.items()}

    @property
    def deciding_metric(self) -> str:
        """`metric`, or the loss where that had to stand in for it."""
        scores = [trial["scores"].get(self.metric) for trial in self.trials if trial["state"] == "finished"]
        return "loss" if scores and all(score is None for score in scores) else self.metric

    def scored_trials(self) -> list[tuple[TrialRow, float]]:
        """The finished trials, each with its validation score in the deciding metric."""
        metric = self.deciding_metric
        finished = [trial for trial in self.trials if trial["state"] == "finished"]
        return [(trial, score) for trial in finished if (score := trial["scores"].get(metric)) is not None]

    def published_figures(self) -> dict[tuple[str, str], float]:
        """By method and metric."""
        return {(row["method"], row["metric"]): row["published"] for row in self.published}

    def progress(self) -> str:
        return f"{len(self.trials):,} trials: {count_states(trial['state'] for trial in self.trials)}"

    def choice_rows(self) -> Rows:
        """The header, then a row of plain text for each method."""
        metric = self.deciding_metric
        return [["method", f"validation {metric}", "chosen setting"]] + [
            [
                name,
                format_number(own["validation"].get(metric)),
                show_setting(own["values"]) or "(the only one)",
            ]
            for name, own in self.chosen.items()
        ]

    def published_rows(self) -> Rows:
        return [["method", "metric", "ours", "published"]] + [
            [row["method"], row["metric"], format_number(row["ours"]), f"{row['published']:g}"]
            for row in self.published
        ]

    def format(self, style: str = "table") -> str:
        """As "table", "markdown" or "latex"."""
        text, table = choose(STYLES, style, "format")
        parts = [text(f"{self.progress()}.")]
        failed = [trial for trial in self.trials if trial["state"] == "failed"]
        parts += [text(f"{trial['name']} failed: {trial['error']}") for trial in failed[:MAX_FAILURES_SHOWN]]
        if self.comparison:
            parts.append(table(self.choice_rows()))
        if self.comparison and not self.conditions:
            parts.append(format_comparison(self.comparison, style))
        for name, comparison in self.conditions.items():
            parts += [text(f"With {name}:"), format_comparison(comparison, style)]
        if self.published:
            parts.append(table(self.published_rows()))
        return "\n\n".join([*parts, *map(text, self.notes), *map(text, self.verdict)])

    def to_json(self) -> dict[str, object]:
        return vars(self) | {
            "path": str(self.path),
            "trials": [{**trial, "run": str(trial["run"])} for trial in self.trials],
            "plots": {caption: str(path) for caption, path in self.plots.items()},
        }


def is_sweep(path: str | Path) -> bool:
    return Folder(path).record_file.is_file()


def _moved(comparison: Comparison, runs: Path) -> Comparison:
    """The comparison, with its runs' folders below `runs`."""

    def move(run: str) -> str:
        return str(runs / PurePath(run).name)

    return {
        **comparison,
        "runs": [{**row, "run": move(row["run"])} for row in comparison["runs"]],
        "methods": [{**row, "runs": list(map(move, row["runs"]))} for row in comparison["methods"]],
    }


def write_ending(results: SweepResults, folder: Folder) -> None:
    """results.json, which marks the sweep's end. Its paths are relative to the sweep's folder."""
    ending = {
        "chosen": results.chosen,
        "comparison": results.comparison and _moved(results.comparison, Path(folder.runs.name)),
        "conditions": {name: _moved(own, Path(folder.runs.name)) for name, own in results.conditions.items()},
        "verdict": results.verdict,
        "published": results.published,
        "notes": results.notes,
        "plots": {caption: path.name for caption, path in results.plots.items()},
    }
    write_stored(folder.results_file, ending)


def read_sweep(path: str | Path) -> SweepResults:
    """The trials of a sweep folder and, once it has ended, its results."""
    folder = Folder(local_path(path))
    record = folder.record
    results = SweepResults(
        folder.path, record.name, record.description, record.metric, folder.rows(), record.baseline
    )
    if not folder.results_file.exists():
        return results
    ending = read_stored(folder.results_file, "a sweep's results", _ADVICE)
    with reading(folder.results_file, _ADVICE):
        return dataclasses.replace(
            results,
            chosen={
                name: own | {"values": portable(own["values"])} for name, own in ending["chosen"].items()
            },
            comparison=ending["comparison"] and _moved(ending["comparison"], folder.runs),
            conditions={name: _moved(own, folder.runs) for name, own in ending.get("conditions", {}).items()},
            verdict=ending.get("verdict", []),
            published=ending["published"],
            notes=list(map(without_folders, ending["notes"])),
            plots={caption: folder.plots / Path(name).name for caption, name in ending["plots"].items()},
        )

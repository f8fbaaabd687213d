"""Reads a sweep folder, finished or not, without JAX."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vcc_jax.configuration.keys import show_value
from vcc_jax.errors import choose
from vcc_jax.evaluation.comparison.formats import STYLES, Rows, format_comparison
from vcc_jax.evaluation.display import format_number
from vcc_jax.sweeps.folder import Folder, count_states, read_json

MAX_FAILURES_SHOWN = 5


def show_setting(values: Mapping[str, Any]) -> str:
    """As `key=value` words, rounded for reading. trials.csv has every digit."""
    return " ".join(
        f"{key}={f'{value:.4g}' if isinstance(value, float) else show_value(value)}"
        for key, value in values.items()
    )


@dataclasses.dataclass
class SweepResults:
    path: Path
    name: str
    description: str
    metric: str  # The validation score that chose the settings.
    # Each has "name", "method", "setting", "seed", "fold", "values", "state" and "run" (its folder), and
    # perhaps "scores" (on validation) or "error".
    trials: list[dict[str, Any]]
    # The rest is empty until the sweep has ended. By method: "setting", "values", "validation", "trials".
    chosen: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    comparison: dict[str, Any] | None = None  # What `compare` returns for the chosen runs, on test.
    published: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    plots: dict[str, Path] = dataclasses.field(default_factory=dict)  # PNG files, by caption.

    @property
    def runs(self) -> dict[str, list[Path]]:
        """Each method's chosen run folders, which have been scored on test."""
        folder = Folder(self.path)
        return {name: [folder.runs / trial for trial in own["trials"]] for name, own in self.chosen.items()}

    def choice_rows(self) -> Rows:
        """The header, then a row of plain text for each method."""
        return [["method", f"validation {self.metric}", "chosen setting"]] + [
            [
                name,
                format_number(own["validation"][self.metric]),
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
        parts = [text(f"{len(self.trials):,} trials: {count_states(self.trials)}.")]
        failed = [trial for trial in self.trials if trial["state"] == "failed"]
        parts += [text(f"{trial['name']} failed: {trial['error']}") for trial in failed[:MAX_FAILURES_SHOWN]]
        if self.comparison:
            parts += [table(self.choice_rows()), format_comparison(self.comparison, style)]
        if self.published:
            parts.append(table(self.published_rows()))
        return "\n\n".join([*parts, *map(text, self.notes)])

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "path": str(self.path),
            "trials": [trial | {"run": str(trial["run"])} for trial in self.trials],
            "plots": {caption: str(path) for caption, path in self.plots.items()},
        }


def is_sweep(path: str | Path) -> bool:
    return Folder(path).info_file.is_file()


def read_sweep(path: str | Path) -> SweepResults:
    """The trials of a sweep folder and, once it has ended, its results."""
    folder = Folder(path)
    trials = [row | {"run": folder.runs / row["name"]} for row in folder.rows()]
    ending = read_json(folder.results_file) or {}
    return SweepResults(
        folder.path,
        **{key: folder.info[key] for key in ("name", "description", "metric")},
        trials=trials,
        plots={caption: folder.plots / Path(name).name for caption, name in ending.get("plots", {}).items()},
        **{key: ending[key] for key in ("chosen", "comparison", "published", "notes") if key in ending},
    )

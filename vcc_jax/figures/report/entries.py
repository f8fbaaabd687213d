"""What a report reads from runs and sweeps."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from vcc_jax.configuration.keys import flatten
from vcc_jax.errors import UserError
from vcc_jax.evaluation.predictions import FILE_NAME, Predictions, read_predictions
from vcc_jax.figures.names import run_names
from vcc_jax.runs import Run
from vcc_jax.sweeps.folder import read_json
from vcc_jax.sweeps.results import SweepResults, is_sweep, read_sweep

MAX_RUNS = 300
EVALUATION_VERSION = 1
_FOLDERS = re.compile(r"(?<![^\s=('\",\[])(?:~\w*|\.{1,2}|[A-Za-z]:)?[/\\]+(?:[^/\\=\n]+[/\\]+)+")


def without_folders(text: str) -> str:
    """Paths are cut to their last part: the rest tells of the machine and its users."""
    return _FOLDERS.sub("", text)


@dataclasses.dataclass(eq=False)
class Entry:
    """A run. Those of one `method` are its seeds or folds."""

    run: Run
    name: str
    method: str

    @functools.cached_property
    def evaluation(self) -> dict[str, Any] | None:
        found = read_json(self.run.path / "evaluation.json")
        if found is not None and found.get("format_version") != EVALUATION_VERSION:
            raise UserError(f"{self.run} was evaluated by another release. Run `vcc evaluate` on it again.")
        return found

    @functools.cached_property
    def predictions(self) -> Predictions:
        return read_predictions(self.run.path / FILE_NAME)

    @functools.cached_property
    def log(self) -> list[dict[str, Any]]:
        return self.run.metrics()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        flat = flatten(self.run.info["config"])
        # This kind of path is split at both kinds of slash.
        return flat | {key: PureWindowsPath(flat[key]).name for key in ("file", "pretrained") if key in flat}

    def curve(self, key: str) -> tuple[list[float], list[float]]:
        """The epochs at which `key` was logged, and its values."""
        lines = [line for line in self.log if line.get(key) is not None]
        return [line["epoch"] for line in lines], [line[key] for line in lines]


def _entries_of(sweep: SweepResults, prefix: str) -> list[Entry]:
    return [
        Entry(
            Run(path),
            f"{prefix}{method} ({path.name})" if len(paths) > 1 else prefix + method,
            prefix + method,
        )
        for method, paths in sweep.runs.items()
        for path in paths
    ]


def read_sources(paths: Sequence[Path]) -> tuple[list[Entry], list[SweepResults]]:
    """Of a sweep, the runs that it chose."""
    paths = list({path.resolve(): path for path in paths}.values())
    if not paths:
        raise UserError("Name at least one run or sweep.")
    sweeps = [read_sweep(path) for path in paths if is_sweep(path)]
    runs = [Run(path) for path in paths if not is_sweep(path)]
    entries = [Entry(run, name, name) for run, name in zip(runs, run_names(runs), strict=True)]
    for sweep in sweeps:
        entries += _entries_of(sweep, f"{sweep.path.resolve().name}: " if len(paths) > 1 else "")
    if len(entries) > MAX_RUNS:
        raise UserError(f"These are {len(entries):,} runs; the limit for one report is {MAX_RUNS}.")
    return entries, sweeps

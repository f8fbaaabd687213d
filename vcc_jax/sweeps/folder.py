"""A sweep folder. Each trial's state is a small file that one worker replaces whole.

Workers share no database and no lock, which network disks do not keep reliably.
"""

import contextlib
import functools
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from vcc_jax.configuration.keys import show_value
from vcc_jax.errors import UserError
from vcc_jax.files import write_csv, write_json
from vcc_jax.locks import locked
from vcc_jax.runs.formats import reading
from vcc_jax.runs.run import Run
from vcc_jax.sweeps.portable import portable, without_folders
from vcc_jax.sweeps.record import SweepRecord
from vcc_jax.sweeps.trials import SCORES, STATES, TrialRow, TrialState, score_names

_NEEDED_KEYS = {"finished": ("point", "values", "curve", "scores"), "failed": ("error",)}


def _checked(state: TrialState) -> TrialState:
    """Raises unless a trial's state has what its readers need. It leaves out any folder of this machine."""
    if state["state"] not in STATES:
        raise ValueError(f"{state['state']!r} is no state of a trial")
    if missing := [key for key in _NEEDED_KEYS.get(state["state"], ()) if state.get(key) is None]:
        raise KeyError(missing[0])
    if state["state"] == "finished":
        for name in (*SCORES, *state["scores"]):
            if not isinstance(state["scores"][name], int | float | None):
                raise ValueError(f"the {name} is not a number")
    if "values" in state:
        state["values"] = portable(state["values"])
    if error := state.get("error"):
        state["error"] = without_folders(error)
    return state


def count_states(states: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).most_common())


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_file = self.path / "sweep.json"
        self.table_file = self.path / "trials.csv"
        self.results_file = self.path / "results.json"
        self.results_table_file = self.path / "results.csv"
        self.page_file = self.path / "results.md"
        self.runs, self.states, self.claims = self.path / "runs", self.path / "states", self.path / "claims"
        self.plots, self.logs = self.path / "plots", self.path / "logs"

    @functools.cached_property
    def record(self) -> SweepRecord:
        if not self.record_file.is_file():
            raise UserError(f"{self.path} is not a sweep: it has no sweep.json.")
        return SweepRecord.read(self.record_file)

    def write_record(self, record: SweepRecord) -> None:
        record.write(self.record_file)
        self.record = record

    def earlier_record(self) -> SweepRecord | None:
        """None for a new sweep, whose folder must hold nothing that the sweep would replace."""
        if self.record_file.exists():
            return self.record
        ours = (self.table_file, *self.results_files(), self.runs, self.states, self.claims, self.plots)
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(f"{self.path} is not a sweep, but has {', '.join(taken)}. Choose another --out.")
        return None

    def results_files(self) -> list[Path]:
        return [self.results_file, self.results_table_file, self.page_file]

    def run(self, name: str) -> Run:
        return Run(self.runs / name)

    def state(self, name: str) -> TrialState:
        file = self.states / f"{name}.json"
        advice = f"Delete it and {self.runs / name}. The sweep's command then trains that one trial again."
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            return {"state": "waiting"}
        with reading(file, advice):
            return _checked(json.loads(content))

    def update(self, name: str, **changes: Unpack[TrialState]) -> TrialState:
        state = _checked(self.state(name) | changes)
        write_json(self.states / f"{name}.json", state)
        return state

    def rows(self) -> list[TrialRow]:
        """Every trial with its state."""
        return [
            {**trial, **self.state(trial["name"]), "run": self.runs / trial["name"]}
            for trial in self.record.trials
        ]

    def write_table(self) -> list[TrialRow]:
        rows = self.rows()
        keys = list(dict.fromkeys(key for row in rows for key in row["values"]))
        scores = score_names(row.get("scores", {}) for row in rows)
        header = ["trial", "state", "method", "setting", "seed", "fold", *keys]
        header += [*(f"validation_{name}" for name in scores), "best_step", "seconds", "run", "error"]

        def cells(row: TrialRow) -> list[object]:
            return [
                *(row.get(name) for name in ("name", "state", "method", "setting", "seed", "fold")),
                *(show_value(row["values"][key]) if key in row["values"] else None for key in keys),
                *(row.get("scores", {}).get(name) for name in (*scores, "step")),
                row.get("seconds"),
                f"{self.runs.name}/{row['name']}",
                row.get("error"),
            ]

        write_csv(self.table_file, header, map(cells, rows))
        return rows

    def claim(self, name: str, worker: int) -> bool:
        """Whether this launch's trial is, or now becomes, the worker's. Making a link is atomic, also on NFS."""
        link = self.claims / name
        with contextlib.suppress(FileExistsError):
            link.symlink_to(f"worker-{worker}")
        return link.readlink().name == f"worker-{worker}"

    def is_free(self, name: str, worker: int) -> bool:
        """Whether no other worker has claimed the trial so far."""
        link = self.claims / name
        return not link.is_symlink() or link.readlink().name == f"worker-{worker}"

    def refusal_file(self, worker: int) -> Path:
        """Why a worker of this launch could not go on."""
        return self.logs / f"worker-{worker}.refusal"

    def refusal_files(self) -> list[Path]:
        return sorted(self.logs.glob("worker-*.refusal"))

    def launching(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a second `vcc sweep` out."""
        return locked(self.path / ".lock", f"Another process is running the sweep in {self.path}.")

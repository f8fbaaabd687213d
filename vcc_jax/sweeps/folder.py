"""A sweep folder. Each trial's state is a small file that one worker replaces whole.

Workers share no database and no lock, which network disks do not keep reliably.
"""

import contextlib
import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from vcc_jax.configuration.keys import show_value
from vcc_jax.errors import UserError
from vcc_jax.files import write_csv, write_json
from vcc_jax.runs import Run

FORMAT_VERSION = 1
SCORES = ("auc", "accuracy", "loss")
# The other states are "waiting", "running" and "interrupted".
ENDED = ("finished", "failed", "pruned", "skipped")

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One training run. The trials of a setting differ only in seed and fold."""

    name: str
    method: str
    setting: int
    seed: int
    fold: int | None


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def count_states(rows: list[Record]) -> str:
    return ", ".join(
        f"{count:,} {state}" for state, count in Counter(row["state"] for row in rows).most_common()
    )


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.info_file = self.path / "sweep.json"
        self.table_file = self.path / "trials.csv"
        self.results_file = self.path / "results.json"
        self.results_table_file = self.path / "results.csv"
        self.page_file = self.path / "results.md"
        self.runs, self.states, self.claims = self.path / "runs", self.path / "states", self.path / "claims"
        self.plots, self.logs = self.path / "plots", self.path / "logs"

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        """sweep.json."""
        info = read_json(self.info_file) if self.path.is_dir() else None
        if not isinstance(info, dict) or not {"format_version", "trials"} <= info.keys():
            raise UserError(f"{self.path} is not a sweep: it has no sweep.json of vcc-jax.")
        if info["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer vcc-jax. Upgrade to open it.")
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        self.info = info | {"format_version": FORMAT_VERSION}
        write_json(self.info_file, self.info)

    def earlier_info(self) -> dict[str, Any]:
        """Empty for a new sweep, whose folder must hold nothing that the sweep would replace."""
        if self.info_file.exists():
            return self.info
        ours = (self.table_file, *self.results_files(), self.runs, self.states, self.claims, self.plots)
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(f"{self.path} is not a sweep, but has {', '.join(taken)}. Choose another --out.")
        return {}

    def results_files(self) -> list[Path]:
        return [self.results_file, self.results_table_file, self.page_file]

    def run(self, name: str) -> Run:
        return Run(self.runs / name)

    def record(self, name: str) -> Record:
        return read_json(self.states / f"{name}.json") or {"state": "waiting"}

    def update(self, name: str, **changes: Any) -> Record:
        record = self.record(name) | changes
        write_json(self.states / f"{name}.json", record)
        return record

    def rows(self) -> list[Record]:
        """Every trial with its record."""
        return [trial | self.record(trial["name"]) for trial in self.info["trials"]]

    def write_table(self) -> list[Record]:
        rows = self.rows()
        keys = list(dict.fromkeys(key for row in rows for key in row["values"]))
        header = ["trial", "state", "method", "setting", "seed", "fold", *keys]
        header += [*(f"validation_{name}" for name in SCORES), "best_step", "seconds", "run", "error"]

        def cells(row: Record) -> list[Any]:
            return [
                *(row[name] for name in ("name", "state", "method", "setting", "seed", "fold")),
                *(show_value(row["values"][key]) if key in row["values"] else None for key in keys),
                *(row.get("scores", {}).get(name) for name in (*SCORES, "step")),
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

    def refusal_file(self, worker: int) -> Path:
        """Why a worker of this launch could not go on."""
        return self.claims / f"worker-{worker}.refusal"

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Keeps a second `vcc sweep` out. The system drops the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"Another process is running the sweep in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

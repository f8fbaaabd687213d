"""A run folder: what it holds, and reading it without JAX."""

import contextlib
import dataclasses
import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from vcc_jax.errors import UserError
from vcc_jax.files import write_json

FORMAT_VERSION = 1


@dataclasses.dataclass
class Run:
    """It stands for its path wherever a path is expected."""

    path: Path

    def __post_init__(self) -> None:
        self.path = Path(self.path)
        self.info_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.splits_file = self.path / "splits.json"
        self.summary_file = self.path / "summary.npz"
        self.code_file = self.path / "user_config.py"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.latest, self.best = self.checkpoints / "latest", self.checkpoints / "best"

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @functools.cached_property
    def info(self) -> dict[str, Any]:
        """config.json."""
        if not self.info_file.is_file():
            raise UserError(f"{self.path} is not a run: it has no config.json.")
        try:
            info = json.loads(self.info_file.read_bytes())
        except ValueError as error:
            raise UserError(f"{self.info_file} is damaged: {error}") from error
        if not isinstance(info, dict) or not {"format_version", "config", "classes"} <= info.keys():
            raise UserError(f"{self.path} is not a run: its config.json is another program's.")
        if info["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer vcc-jax. Upgrade to open it.")
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        self.info = {"format_version": FORMAT_VERSION, **info}
        write_json(self.info_file, self.info)

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, less a last one that a crash cut short."""
        lines = self.metrics_file.read_text().split("\n")[:-1] if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines]

    def cases(self) -> list[dict[str, Any]]:
        """The id, split, patient and pixel hash of each case that the run was made with."""
        return json.loads(self.splits_file.read_bytes()) if self.splits_file.exists() else []

    def has_started(self) -> bool:
        """Whether it holds any result."""
        return any(self.checkpoints.glob("*/*")) or (
            self.metrics_file.exists() and self.metrics_file.stat().st_size > 0
        )

    def prune(self, keep_best: bool = True) -> None:
        """Deletes the checkpoint that only resuming needs, or both. The run can then train no further."""
        self.write_info(self.info | {"pruned": True})
        shutil.rmtree(self.latest if keep_best else self.checkpoints, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other writers out. The system drops the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"Another process is writing {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

"""A run folder: what it holds, and reading it without JAX."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from vcc_jax.errors import UserError, machine_fault
from vcc_jax.files import local_path
from vcc_jax.locks import locked
from vcc_jax.runs.formats import FORMAT_VERSION, Stored, check_version, reading
from vcc_jax.runs.record import RunRecord

T = TypeVar("T")


def _checksum(notes: Stored) -> str:
    return hashlib.sha256(json.dumps(notes, sort_keys=True).encode()).hexdigest()


def sealed(notes: Stored) -> Stored:
    """The notes as they are stored: with the format's version and a checksum of their own."""
    versioned = notes | {"format_version": FORMAT_VERSION}
    return versioned | {"notes_checksum": _checksum(versioned)}


def notes_of(checkpoint: Path) -> Stored:
    notes = json.loads((checkpoint / "notes" / "metadata").read_bytes())
    check_version(notes, checkpoint, "a checkpoint")
    expected = notes.pop("notes_checksum", None)
    predates_checksums = notes["format_version"] == 1 and expected is None
    if not predates_checksums and expected != _checksum(notes):
        raise ValueError("its notes do not match their checksum")
    return notes


def newest_in(slot: Path) -> Path | None:
    """A checkpoint's folder is given a number as its name only once it is whole."""
    numbered = (path for path in slot.glob("*") if path.name.isdecimal())
    return max(numbered, key=lambda path: int(path.name), default=None)


def read_newest(slot: Path, read: Callable[[Path], T]) -> T | None:
    """Applies `read` to the slot's checkpoint, again if training replaces it meanwhile. None if it is empty."""
    while (path := newest_in(slot)) is not None:
        try:
            return read(path)
        except Exception as error:  # Orbax wraps its storage errors in plain Exceptions.
            if newest_in(slot) != path:
                continue
            if isinstance(error, UserError | PermissionError) or machine_fault(error):
                raise
            raise UserError(
                f"The checkpoint {path} is damaged: {str(error)[:300].rstrip('.')}. "
                "Restore it from a copy, use the run's other checkpoint, or train again in a new folder."
            ) from error
    return None


def read_notes(slot: Path) -> Stored | None:
    """What was saved beside the weights, such as "step" and, from format 2 on, their "checksum"."""
    return read_newest(slot, notes_of)


STOPPED_EARLY = "stopped_early"  # True in the last line of the log, if `train.patience` ended the run.


@dataclasses.dataclass
class Run:
    """It stands for its path wherever a path is expected."""

    path: Path

    def __post_init__(self) -> None:
        self.path = local_path(self.path)
        self.info_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.splits_file = self.path / "splits.json"
        self.summary_file = self.path / "summary.npz"
        self.code_file = self.path / "user_config.py"
        self.code_folder = self.path / "user_code"
        self.events = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.latest, self.best = self.checkpoints / "latest", self.checkpoints / "best"

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @functools.cached_property
    def record(self) -> RunRecord:
        if not self.info_file.is_file():
            raise UserError(f"{self.path} is not a run: it has no config.json.")
        return RunRecord.read(self.info_file)

    def write_record(self, record: RunRecord) -> None:
        record.write(self.info_file)
        self.__dict__.pop("record", None)

    def metrics(self) -> list[Stored]:
        """The lines of metrics.jsonl, less a last one that a crash cut short."""
        content = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        lines = []
        for number, text in enumerate(content.split(b"\n")[:-1], 1):
            with reading(self.metrics_file, f"Delete its line {number}, or restore the file from a copy."):
                line = json.loads(text)
                lines.append(line | {"step": int(line["step"]), "time": line["time"]})
        return lines

    def early_stop(self) -> int | None:
        """The step at which `train.patience` ended the run, if it did."""
        lines = self.metrics()
        return lines[-1]["step"] if lines and lines[-1].get(STOPPED_EARLY) else None

    def has_started(self) -> bool:
        """Whether it holds any result."""
        return any(self.checkpoints.glob("*/*")) or (
            self.metrics_file.exists() and self.metrics_file.stat().st_size > 0
        )

    def prune(self, keep_best: bool = True) -> None:
        """Deletes the checkpoint that only resuming needs, or both. The run can then train no further."""
        self.write_record(dataclasses.replace(self.record, pruned=True))
        shutil.rmtree(self.latest if keep_best else self.checkpoints, ignore_errors=True)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other writers out."""
        return locked(self.path / ".lock", f"Another process is writing {self.path}.")

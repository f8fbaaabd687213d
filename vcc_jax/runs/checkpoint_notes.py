"""Finds the checkpoint in a folder such as checkpoints/best and reads its notes, without JAX."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from vcc_jax.errors import UserError, machine_fault
from vcc_jax.runs.formats import FORMAT_VERSION, Stored, check_version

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

"""Checkpoints of host arrays, so that they open on any number and kind of device. Each has a checksum."""

import concurrent.futures
import dataclasses
import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from vcc_jax.errors import UserError, is_full_disk, machine_fault
from vcc_jax.files import flush_to_disk
from vcc_jax.runs.checkpoint_notes import newest_in, notes_of, read_newest, read_notes, sealed
from vcc_jax.runtime import orbax_folders
from vcc_jax.runtime.devices import Tree
from vcc_jax.runtime.notes import Notes

_UNCHECKED = "unchecked"  # A new checkpoint's name until it has been read back.

_WRITER = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
_BEING_WRITTEN: dict[Path, concurrent.futures.Future[None]] = {}  # By the slot's folder.


def _named(tree: object) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf
        for path, leaf in leaves
    }


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    notes: Notes  # Always with the arrays' checksum.
    arrays: dict[str, np.ndarray]  # By dotted path, such as "params.head.logits.kernel".

    def shaped_like(self, like: Tree) -> Tree:
        """A tree shaped like `like`, in the dtypes that were saved."""
        wanted = _named(like)
        for name, leaf in wanted.items():
            found = self.arrays[name].shape if name in self.arrays else "nothing"
            if found != leaf.shape:
                raise UserError(
                    f"{self.path.parent} does not fit the model: {name} needs {leaf.shape}, but it has {found}."
                )
        return jax.tree.unflatten(jax.tree.structure(like), [self.arrays[name] for name in wanted])


def _read_checkpoint(path: Path) -> Checkpoint:
    notes, arrays = Notes.from_stored(notes_of(path)), orbax_folders.read_arrays(path)
    checksum = _checksum(arrays)
    if notes.checksum not in (None, checksum):
        raise ValueError("its weights do not match their checksum")
    return Checkpoint(path, dataclasses.replace(notes, checksum=checksum), arrays)


def _write_and_check(path: Path, arrays: dict[str, np.ndarray], notes: Notes) -> None:
    stored = dataclasses.replace(notes, checksum=_checksum(arrays)).to_stored()
    orbax_folders.write(path, arrays, sealed(stored))
    flush_to_disk(*path.rglob("*"), path)
    try:
        _read_checkpoint(path)
    except Exception as error:
        if machine_fault(error):
            raise
        message = "The new checkpoint did not read back as it was written, so any earlier one is kept"
        raise OSError(errno.EIO, message, str(path.parent)) from error


@dataclasses.dataclass(frozen=True)
class Slot:
    """Holds one checkpoint. The old one is deleted only after the new one has been read back.

    One process writes it, and any number may read it meanwhile.
    """

    folder: Path

    def in_background(self, write: Callable[[], None]) -> concurrent.futures.Future[None]:
        """Calls `write`, which saves to this slot, after all earlier ones. This process's reads wait for it."""
        for folder in [folder for folder, save in _BEING_WRITTEN.items() if save.done()]:
            del _BEING_WRITTEN[folder]
        save = _BEING_WRITTEN[self.folder.resolve()] = _WRITER.submit(write)
        return save

    def _wait(self) -> None:
        if save := _BEING_WRITTEN.get(self.folder.resolve()):
            concurrent.futures.wait([save])

    def notes(self) -> Notes | None:
        """The notes alone, which is quick; None if the slot is empty."""
        self._wait()
        stored = read_notes(self.folder)
        return None if stored is None else Notes.from_stored(stored)

    def step(self) -> int:
        """The step at which its checkpoint was saved; 0 if it is empty."""
        notes = self.notes()
        return notes.step if notes else 0

    def read(self) -> Checkpoint:
        """The notes and arrays of one and the same checkpoint, verified."""
        self._wait()
        if (checkpoint := read_newest(self.folder, _read_checkpoint)) is None:
            raise UserError(f"{self.folder} holds no checkpoint.")
        return checkpoint

    def arrays(self) -> dict[str, np.ndarray]:
        return self.read().arrays

    def restore(self, like: Tree) -> Tree:
        return self.read().shaped_like(like)

    def save(self, tree: object, notes: Notes) -> None:
        arrays = {name: np.asarray(leaf) for name, leaf in _named(tree).items()}
        old = newest_in(self.folder)
        new = self.folder / str(int(old.name) + 1 if old else 1)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._delete_all_but(old)  # A killed process may have left a half-written one.
        try:
            _write_and_check(self.folder / _UNCHECKED, arrays, notes)
            (self.folder / _UNCHECKED).rename(new)
            flush_to_disk(self.folder)
        except Exception as error:
            self._delete_all_but(old)
            if is_full_disk(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder)) from error
            raise
        self._delete_all_but(new)

    def _delete_all_but(self, kept: Path | None) -> None:
        for path in self.folder.iterdir():
            if path != kept:
                shutil.rmtree(path, ignore_errors=True)

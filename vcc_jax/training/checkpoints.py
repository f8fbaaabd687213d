"""Orbax checkpoints of host arrays, so that they open on any number and kind of device."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vcc_jax.errors import UserError

FORMAT_VERSION = 1


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf
        for path, leaf in leaves
    }


def _checkpointer() -> Any:
    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(),
        active_processes={jax.process_index()},
        barrier_sync_key_prefix="vcc",
    )
    arrays = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    handler = ocp.CompositeCheckpointHandler(
        arrays=arrays,
        notes=notes,
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Holds one checkpoint. The old one is deleted only after the new one is whole."""

    folder: Path

    def _newest(self) -> Path | None:
        # Orbax gives a folder its final name last, so a half-written one is not a number.
        return max(
            (path for path in self.folder.glob("*") if path.name.isdecimal()),
            key=lambda path: int(path.name),
            default=None,
        )

    def notes(self) -> dict[str, Any] | None:
        """What was saved beside the arrays, such as "step"; None if the slot is empty."""
        if (path := self._newest()) is None:
            return None
        try:
            notes = json.loads((path / "notes" / "metadata").read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"The checkpoint {path} is damaged: {error}") from error
        if notes["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer vcc-jax. Upgrade to open it.")
        return notes

    def save(self, tree: Any, notes: dict[str, Any]) -> None:
        old = self._newest()
        path = self.folder.absolute() / str(int(old.name) + 1 if old else 1)
        self.folder.mkdir(parents=True, exist_ok=True)
        arguments = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(_named(tree)),
            notes=ocp.args.JsonSave(notes | {"format_version": FORMAT_VERSION}),
        )
        _checkpointer().save(path, arguments)
        for other in self.folder.iterdir():
            if other.name != path.name:
                shutil.rmtree(other, ignore_errors=True)

    def arrays(self) -> dict[str, np.ndarray]:
        """By dotted path, such as "params.head.logits.kernel"."""
        if self.notes() is None or (path := self._newest()) is None:
            raise UserError(f"{self.folder} holds no checkpoint.")
        try:
            return _checkpointer().restore(
                path.absolute(), ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
            )["arrays"]
        except Exception as error:  # Orbax wraps its storage errors in plain Exceptions.
            raise UserError(f"The checkpoint {path} is damaged: {str(error)[:300]}") from error

    def restore(self, like: Any) -> Any:
        """A tree shaped like `like`, in the dtypes that were saved."""
        saved, wanted = self.arrays(), _named(like)
        for name, leaf in wanted.items():
            if name not in saved or saved[name].shape != leaf.shape:
                found = saved[name].shape if name in saved else "nothing"
                raise UserError(
                    f"{self.folder} does not fit the model: {name} needs {leaf.shape}, but it has {found}."
                )
        return jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in wanted])

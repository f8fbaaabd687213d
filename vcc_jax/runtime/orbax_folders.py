"""Named arrays and JSON notes in one Orbax folder, under any path."""

import dataclasses
import logging
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import gpath

from vcc_jax.runs.formats import Stored

_ORBAX = threading.Lock()  # It numbers its operations with one counter for the whole process.


class _LiteralPath(gpath.PosixGPath):
    """Orbax's own paths take the folder's name as part of a pattern, and so find nothing below `run[1]`."""

    def glob(self, pattern: str) -> Iterator["_LiteralPath"]:
        return map(_LiteralPath, Path(self).glob(pattern))


@dataclasses.dataclass(frozen=True)
class _WithoutEchoes:
    show_others: Callable[["sys.UnraisableHookArgs"], object]

    def __call__(self, report: "sys.UnraisableHookArgs") -> None:
        if str(report.exc_value) != "Event loop is closed":
            self.show_others(report)


def _is_no_echo(record: logging.LogRecord) -> bool:
    is_from_orbax = "orbax" in record.pathname or "orbax" in record.getMessage()
    return not (record.exc_info and is_from_orbax)


def _silence_echoes() -> None:
    """Orbax raises the error of the first array that fails. Each other one under way would print a traceback."""
    for name in ("asyncio", "absl"):
        logging.getLogger(name).addFilter(_is_no_echo)
    if not isinstance(sys.unraisablehook, _WithoutEchoes):
        sys.unraisablehook = _WithoutEchoes(sys.unraisablehook)


def _checkpointer() -> ocp.Checkpointer:
    _silence_echoes()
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


def write(folder: Path, arrays: dict[str, np.ndarray], notes: Stored) -> None:
    content = ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(notes))
    with _ORBAX:
        _checkpointer().save(_LiteralPath(folder.absolute()), content)
    erase_paths(folder)


def erase_paths(folder: Path) -> None:
    """Orbax needs its markers only to exist, but writes the absolute path into them."""
    for marker in folder.rglob("commit_success.txt"):
        marker.write_bytes(b"")


def read_arrays(folder: Path) -> dict[str, np.ndarray]:
    own_store = Path("arrays", "ocdbt.process_0")
    if (folder / "arrays" / "manifest.ocdbt").exists() or not (folder / own_store).exists():
        return _restore(folder)
    # Format 1 wrote no main index under a path such as `run[1]`. The writing process's own store is whole.
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, "checkpoint")
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(own_store.name))
        shutil.copytree(folder / own_store, copy / "arrays", dirs_exist_ok=True)
        return _restore(copy)


def _restore(folder: Path) -> dict[str, np.ndarray]:
    wanted = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
    with _ORBAX:
        arrays = _checkpointer().restore(_LiteralPath(folder.absolute()), wanted)["arrays"]
    return {name: np.asarray(array) for name, array in arrays.items()}

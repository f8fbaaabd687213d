"""Switches JAX's cache of compiled programs on, and rebuilds its damaged entries."""

import dataclasses
import glob
import logging
import os
import re
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import jax

from vcc_jax.files import cache_folder

log = logging.getLogger(__name__)

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(?P<program>[^']*)'")


def use_compilation_cache() -> None:
    settings = jax.config.values
    if settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder("compiled")))
    if not isinstance(warnings.showwarning, _Repairer):
        warnings.showwarning = _Repairer(warnings.showwarning)


@dataclasses.dataclass(frozen=True)
class _Repairer:
    """JAX only warns of a damaged entry and never replaces one, so every later run would compile anew.

    The warning comes before it compiles, so an entry that is deleted then is written again in the same run.
    """

    show_others: Callable[..., None]

    def __call__(self, message: Warning | str, *details: object, **named: object) -> None:
        unreadable = _UNREADABLE.match(str(message))
        if not (unreadable and _delete_damaged_entries(unreadable["program"])):
            self.show_others(message, *details, **named)


def _delete_damaged_entries(program: str) -> bool:
    """Whether there were any. The warning names the program, but not which of its entries was read."""
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    damaged = [path for path in folder.glob(f"{glob.escape(program)}-*-cache") if _is_damaged(path)]
    for path in damaged:
        path.unlink(missing_ok=True)
    if damaged:
        log.warning(f"A compiled program in the cache {folder} was damaged. It is being compiled again.")
    return bool(damaged)


def _is_damaged(entry: Path) -> bool:
    """Where JAX compresses with zstd and not zlib, every entry counts. That costs only their compilation."""
    try:
        zlib.decompress(entry.read_bytes())
    except (OSError, MemoryError):
        return False
    except zlib.error:
        return True
    return False

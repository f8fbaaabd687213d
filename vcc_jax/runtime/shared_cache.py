"""With several processes, the compilation cache serves all of them or none.

Only the first process writes to it. Where the others cannot read its entries, it alone would skip a compilation,
and on GPUs they would wait for its share of the autotuning, which XLA divides among the processes.
"""

import contextlib
import functools
import logging
import tempfile
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from vcc_jax.runtime import hosts

log = logging.getLogger(__name__)


@functools.cache
def drop_unshared_cache() -> None:
    """All processes must call it, before they compile anything together."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"] if settings["jax_enable_compilation_cache"] else None
    # The folder's path is part of each entry's key, so another path to the same folder would miss too.
    if len(set(hosts.gather(folder))) == 1 and (not folder or "://" in folder or _is_shared(Path(folder))):
        return
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    log.warning(
        "Warning: the hosts do not share a compilation cache, so each launch compiles anew. "
        "Point VCC_CACHE to one folder on a disk that they share."
    )


def _is_shared(folder: Path) -> bool:
    """Whether every process sees a file that the first one makes there."""
    with contextlib.ExitStack() as stack:
        probe = None
        if hosts.is_writer():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                probe = Path(
                    stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-")).name
                )
        name = hosts.gather(probe and probe.name)[0]
        return all(hosts.gather(name is not None and (folder / name).exists()))

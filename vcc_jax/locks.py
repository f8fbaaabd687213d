"""The exclusive lock between processes. The system drops it when its process dies."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from vcc_jax.errors import ResourceError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(file: Path, busy: str, *, wait: bool = False) -> Iterator[None]:
    """A lock on `file`. If another process has it, `busy` is the refusal or, with `wait`, logged while waiting."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(file, thread_local=False)
    try:
        held = lock.acquire(timeout=1 if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise ResourceError(busy) from None
        log.info(busy)
        held = lock.acquire()
    with held:
        yield

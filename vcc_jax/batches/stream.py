"""Makes batches ahead of their use, in Grain's threads."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import grain
import numpy as np

from vcc_jax.batches.examples import Example, stack
from vcc_jax.batches.rows import Slots

Sent = TypeVar("Sent")  # What `send` returns when it has put stacked examples on the devices.

MAX_THREADS = 16


def job_cores() -> int:
    """The cores that this process may use. Not every Slurm cluster binds a task to the cores that it was given."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    given = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(cores, int(given)) if given.isdecimal() else cores


@contextmanager
def prefetched(
    make: Callable[[int], Sent], steps: range, threads: int | None = None
) -> Iterator[Iterator[Sent]]:
    """A context with `make(step)` for each step, in order. By default, half the cores have a thread."""
    threads = threads or min(MAX_THREADS, max(1, job_cores() // 2))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1)
    batches = iter(grain.MapDataset.range(steps.start, steps.stop).map(make).to_iter_dataset(options))
    try:
        yield batches
    finally:
        batches.close()


def ordered_batches(
    load: Callable[[int], Example],
    count: int,
    slots: Slots,
    send: Callable[[Example], Sent],
    *,
    batch_size: int,
    longest: int | None,
) -> AbstractContextManager[Iterator[Sent]]:
    """A context with examples 0 to count - 1, each once. The last batch is padded with its first example."""

    def make(index: int) -> Sent:
        first = index * batch_size
        valid = (slots >= 0) & (first + slots < count)
        rows = (first + np.where(valid, slots, 0)).ravel().tolist()
        loaded = {row: load(row) for row in set(rows)}
        return send(stack([loaded[row] for row in rows], longest, slots.shape) | {"valid": valid})

    return prefetched(make, range(math.ceil(count / batch_size)))

"""Makes batches ahead of their use, in Grain's threads."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import grain
import numpy as np

from vcc_jax.batches.examples import Example, stack
from vcc_jax.batches.rows import Slots
from vcc_jax.parallel import usable_cores

Sent = TypeVar("Sent")  # What `send` returns when it has put stacked examples on the devices.

MAX_THREADS = 16


@contextmanager
def prefetched(
    make: Callable[[int], Sent], steps: range, threads: int | None = None
) -> Iterator[Iterator[Sent]]:
    """A context with `make(step)` for each step, in order. By default, half the cores have a thread."""
    threads = threads or min(MAX_THREADS, max(1, usable_cores() // 2))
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

"""Streams batches through Grain. A batch depends only on the seed and its step, so resuming needs no state."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias, TypeVar

import grain
import numpy as np
from jaxtyping import Int

from vcc_jax.batches.examples import Example, stack

Slots: TypeAlias = Int[np.ndarray, "*layout"]  # Each row's place in the batch; -1 is padding.
Sent = TypeVar("Sent")  # What `send` returns when it has put stacked examples on the devices.

MAX_THREADS = 16


def _assemble(load: Callable[[int], Example], slots: Slots, longest: int | None) -> Example:
    """Padding repeats the batch's first example, so that it is finite wherever real examples are."""
    places = np.maximum(slots, 0).ravel().tolist()
    loaded = {place: load(place) for place in set(places)}
    stacked = stack([loaded[place] for place in places], longest, slots.shape)
    return stacked | {"valid": slots >= 0}


@contextmanager
def _prefetched(make: Callable[[int], Sent], start: int, stop: int) -> Iterator[Iterator[Sent]]:
    threads = min(MAX_THREADS, max(1, (os.cpu_count() or 1) // 2))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1)
    batches = iter(grain.MapDataset.range(start, stop).map(make).to_iter_dataset(options))
    try:
        yield batches
    finally:
        batches.close()


def training_batches(
    load: Callable[[int, np.random.Generator], Example],
    order: Callable[[int], int],
    slots: Slots,
    send: Callable[[Example], Sent],
    *,
    batch_size: int,
    seed: int,
    steps: range,
    longest: int,
) -> AbstractContextManager[Iterator[Sent]]:
    """A context with the batches of `steps`. `order` gives the case at each position of the stream."""

    def make(step: int) -> Sent:
        def at(place: int) -> Example:
            position = step * batch_size + place
            example = load(order(position), np.random.default_rng([seed, position]))
            return example | {"position": np.array(position % 2**32, np.uint32)}

        return send(_assemble(at, slots, longest))

    return _prefetched(make, steps.start, steps.stop)


def ordered_batches(
    load: Callable[[int], Example],
    count: int,
    slots: Slots,
    send: Callable[[Example], Sent],
    *,
    batch_size: int,
    longest: int | None,
) -> AbstractContextManager[Iterator[Sent]]:
    """A context with examples 0 to count - 1, each once. The last batch is padded."""

    def make(index: int) -> Sent:
        first = index * batch_size
        real = np.where(first + slots < count, slots, -1)
        return send(_assemble(lambda place: load(first + place), real, longest))

    return _prefetched(make, 0, math.ceil(count / batch_size))

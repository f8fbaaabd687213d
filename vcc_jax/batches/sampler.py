"""Which case each row of a batch holds. That depends only on the seed and the step, so resuming needs no state."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Int, UInt32

from vcc_jax.batches.examples import Example, Loader, shuffle_patches, stack

Slots: TypeAlias = Int[np.ndarray, "*layout"]  # Each row's place in the batch; -1 is padding.


class BatchIndices(NamedTuple):
    """This process's part of a training batch."""

    cases: Int[np.ndarray, "*layout"]
    positions: Int[np.ndarray, "*layout"]  # In the endless stream of examples.
    valid: Bool[np.ndarray, "*layout"]
    seed: int

    def patch_order(self, position: int, patches: int) -> Int[np.ndarray, " patches"]:
        """The shuffled order of the patches of the bag at this position."""
        return np.random.default_rng([self.seed, position]).permutation(patches)

    @property
    def wrapped_positions(self) -> UInt32[np.ndarray, "*layout"]:
        return (self.positions % 2**32).astype(np.uint32)


@dataclasses.dataclass(frozen=True, eq=False)
class BatchSampler:
    """A run's training batches, before anything is read."""

    order: Callable[[int], int]  # The case at each position of the stream.
    slots: Slots
    batch_size: int
    seed: int

    def at_each(self, steps: range, length: int) -> BatchIndices:
        """The batches of `steps` along a second axis, which the last of them fills up to `length`."""
        batches = [self.at(step) for step in steps]
        batches += batches[-1:] * (length - len(steps))
        cases, positions, valid, _ = zip(*batches, strict=True)
        return BatchIndices(np.stack(cases, 1), np.stack(positions, 1), np.stack(valid, 1), self.seed)

    def at(self, step: int) -> BatchIndices:
        """The step's batch. Padding repeats its first example, so that it is finite wherever real ones are."""
        positions = step * self.batch_size + np.maximum(self.slots, 0).astype(np.int64)
        cases = np.reshape([self.order(position) for position in positions.ravel().tolist()], positions.shape)
        return BatchIndices(cases, positions, self.slots >= 0, self.seed)


def load_rows(load: Loader, longest: int, patches: int, rows: BatchIndices) -> Example:
    """The rows' examples, stacked. `longest` is the most fixations of any case, and `patches` are shuffled."""
    positions = rows.positions.ravel().tolist()
    loaded = {}
    for position, case in dict(zip(positions, rows.cases.ravel().tolist(), strict=True)).items():
        loaded[position] = load(case)
        if patches:
            loaded[position] = shuffle_patches(loaded[position], rows.patch_order(position, patches))
    stacked = stack([loaded[position] for position in positions], longest, rows.valid.shape)
    return stacked | {"valid": rows.valid, "position": rows.wrapped_positions}

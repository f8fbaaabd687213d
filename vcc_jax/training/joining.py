"""Stacks a state's small arrays of one shape, so that an accelerator updates hundreds of them in one launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath

AnyArray = jax.Array | np.ndarray


def small_kind(array: AnyArray, marks: Iterable[Hashable]) -> Hashable:
    """What a vector must have in common with others to be stacked with them.

    It is None for a matrix, whose slice would have to be copied before a product could read it.
    """
    return (array.shape, array.dtype, *marks) if array.ndim <= 1 else None


class FusedArrays:
    """Between a list of arrays and a shorter one, in which those of one kind are stacked. None stays alone."""

    def __init__(self, kinds: Sequence[Hashable]) -> None:
        members: dict[Hashable, list[int]] = defaultdict(list)
        for place, kind in enumerate(kinds):
            members[place if kind is None else kind].append(place)
        self._groups, self._count = list(members.values()), len(kinds)
        self.firsts = [group[0] for group in self._groups]

    @classmethod
    def of_state(cls, leaves: Sequence[tuple[KeyPath, AnyArray]]) -> "FusedArrays":
        """Parameters, statistics and each of the optimiser's moments have stacks of their own."""
        return cls(
            [small_kind(leaf, (key for key in path if not isinstance(key, DictKey))) for path, leaf in leaves]
        )

    def join(self, arrays: Sequence[AnyArray]) -> list[AnyArray]:
        stack = jnp.stack if any(isinstance(array, jax.Array) for array in arrays) else np.stack
        return [
            stack([arrays[place] for place in group]) if len(group) > 1 else arrays[group[0]]
            for group in self._groups
        ]

    def part(self, joined: Sequence[AnyArray]) -> list[AnyArray]:
        """Undoes `join`."""
        arrays: dict[int, AnyArray] = {}
        for group, array in zip(self._groups, joined, strict=True):
            rows = [array[row, ...] for row in range(len(group))] if len(group) > 1 else [array]
            arrays.update(zip(group, rows, strict=True))
        return [arrays[place] for place in range(self._count)]

    def part_outside_jit(self, joined: Sequence[AnyArray]) -> list[AnyArray]:
        """The stacks are small, and are cut on the host. On a device, each cut would be compiled."""
        stacks = {place: joined[place] for place, group in enumerate(self._groups) if len(group) > 1}
        on_host = jax.device_get(stacks)
        return self.part([on_host.get(place, array) for place, array in enumerate(joined)])

"""Stacks a state's small arrays of one shape, so that an accelerator updates hundreds of them in one launch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath

AnyArray = jax.Array | np.ndarray

_SMALL = 2**13  # Entries. A matrix's slice would have to be copied before a product could read it.


class Joining:
    """Between a list of arrays and a shorter one. It works on the host and under jit."""

    def __init__(self, leaves: Sequence[tuple[KeyPath, AnyArray]], *, joins: bool) -> None:
        members: dict[Hashable, list[int]] = defaultdict(list)
        for place, (path, leaf) in enumerate(leaves):
            role = tuple(key for key in path if not isinstance(key, DictKey))  # Such as Adam's first moment.
            members[(role, leaf.shape, leaf.dtype) if joins and leaf.size <= _SMALL else place].append(place)
        self._groups, self._count = list(members.values()), len(leaves)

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

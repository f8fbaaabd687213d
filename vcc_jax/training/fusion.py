"""From one device's gradients to new parameters. An accelerator does it with few launches and few exchanges."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import DictKey, KeyPath
from jaxtyping import Array, Float

from vcc_jax.layers.context import is_below
from vcc_jax.ops.platform import materialise, uses_cpu_kernels
from vcc_jax.training.optimizers import Params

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


_SMALL_ARRAY = 2**14  # Entries.
# The entries that devices exchange at a time. Later buckets travel while earlier layers' gradients are made.
_BUCKET = 10**7


def global_norm(arrays: Iterable[Array]) -> Float[Array, ""]:
    """Small arrays are joined first, since each distinct shape would be another kernel to compile."""
    flat = [array.ravel() for array in arrays]
    joined = jnp.concatenate(
        [jnp.zeros(0, jnp.float32), *(part for part in flat if part.size < _SMALL_ARRAY)]
    )
    squares = [
        jnp.sum(part * part) for part in [*(part for part in flat if part.size >= _SMALL_ARRAY), joined]
    ]
    return jnp.sqrt(jnp.stack(squares).sum())


def in_own_layout(gradient: Array) -> Array:
    """A convolution's gradient comes in another layout, to which XLA would turn the parameter and its moments."""
    if uses_cpu_kernels() or gradient.ndim <= 2:
        return materialise(gradient)
    return jax.lax.optimization_barrier(gradient.ravel()).reshape(gradient.shape)


def summed_in_buckets(gradients: Params, axis: str) -> tuple[Params, Float[Array, ""]]:
    """Their sum over the devices, and its norm."""
    ends = dict(zip(gradients, itertools.accumulate(array.size for array in gradients.values()), strict=True))
    summed, buckets = {}, []
    for _, group in itertools.groupby(gradients, lambda path: ends[path] // _BUCKET):
        arrays = {path: gradients[path] for path in group}
        buckets.append(jax.lax.psum(jnp.concatenate([array.ravel() for array in arrays.values()]), axis))
        start = 0
        for path, array in arrays.items():
            summed[path] = buckets[-1][start : start + array.size].reshape(array.shape)
            start += array.size
    return summed, global_norm(buckets)


class Stacks:
    """Stacks the small parameters of one shape, for an optimiser that treats each entry by itself.

    A stack goes by its first member's path. `parts` have rates of their own, and so stacks of their own.
    """

    def __init__(self, params: Params, parts: Iterable[str]) -> None:
        self._paths, parts = sorted(params), list(parts)
        self._joining = FusedArrays(
            [small_kind(params[path], [is_below([path], [part]) for part in parts]) for path in self._paths]
        )
        self._firsts = [self._paths[place] for place in self._joining.firsts]

    def stacked(self, tree: optax.OptState) -> optax.OptState:
        """Changes each dict in `tree` that has an array for every parameter."""
        return _for_dicts(tree, self._paths, self._firsts, self._joining.join)

    def unstacked(self, tree: optax.OptState) -> optax.OptState:
        return _for_dicts(tree, self._firsts, self._paths, self._joining.part)


def _for_dicts(
    tree: optax.OptState, old: list[str], new: list[str], change: Callable[[list], list]
) -> optax.OptState:
    def has_all(node: object) -> bool:
        return isinstance(node, dict) and node.keys() == set(old)

    def changed(node: Params) -> Params:
        return dict(zip(new, change([node[path] for path in old]), strict=True)) if has_all(node) else node

    return jax.tree.map(changed, tree, is_leaf=has_all)

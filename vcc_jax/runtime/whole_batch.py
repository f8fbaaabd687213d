"""Gives each device the whole (micro)batch, for terms and augmentations in which examples interact."""

from collections.abc import Iterable
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.errors import UserError
from vcc_jax.runtime.devices import AXIS, Tree

Shapes = list[tuple[int, ...]]  # Of a tree's leaves.


def shapes_of(tree: object) -> Shapes:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _joined(array: Array, size: int, axis: int = 0) -> Array:
    """All devices' examples in the batch's order, without the padding that follows the first `size`."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(_joined(jax.random.key_data(array), size, axis))
    return jax.lax.slice_in_dim(jax.lax.all_gather(array, AXIS, axis=axis, tiled=True), 0, size, axis=axis)


def gather_rows(tree: Tree, size: int) -> Tree:
    """For arrays whose first axis is that of the examples."""
    return jax.tree.map(lambda array: _joined(array, size), tree)


def gather_batch(batch: Batch, size: int) -> Batch:
    return gather_rows(batch.replace(summary=None), size).replace(summary=batch.summary)


def take_rows(batch: Batch, rows: Int[Array, " n"]) -> Batch:
    taken = jax.tree.map(lambda array: jnp.asarray(array)[rows], batch.replace(summary=None))
    return taken.replace(summary=batch.summary)


def own_share(whole: Batch, rows: int) -> Batch:
    """Undoes `gather_batch`. Padding repeats the first example, so that it is finite."""
    places = jax.lax.axis_index(AXIS) * rows + jnp.arange(rows)
    is_real = places < len(whole.valid)
    own = take_rows(whole, jnp.where(is_real, places, 0))
    return own.replace(valid=own.valid & is_real)


def _gather(tree: object, with_one_more: Shapes, size: int) -> object:
    """`with_one_more` are the shapes that the tree would have if this device had one more example."""
    leaves, structure = jax.tree.flatten(tree)
    # For each leaf, the axes that grow with the batch and by how much. A length alone could be chance.
    growth = [
        {axis: after[axis] - length for axis, length in enumerate(before) if after[axis] != length}
        for before, after in zip(shapes_of(tree), with_one_more, strict=True)
    ]
    if any(list(axes.values()) not in ([], [1]) for axes in growth):
        return _Unjoinable()
    for place, axes in enumerate(growth):
        for axis in axes:
            leaves[place] = _joined(leaves[place], size, axis)
    return jax.tree.unflatten(structure, leaves)


@jax.tree_util.register_static
class _Unjoinable:
    """It takes the place of an output that could not be joined, which matters only if a term reads it."""


@jax.tree_util.register_pytree_node_class
class _WholeOutputs(dict[str, object]):
    def __getitem__(self, name: str) -> object:
        if isinstance(output := super().__getitem__(name), _Unjoinable):
            raise UserError(
                f"The output {name!r} cannot be joined across devices, because it does not have one row for each "
                "example. Return it with the examples on one axis, or declare the term with per_example=True."
            )
        return output

    def get(self, name: str, default: object = None) -> object:
        return self[name] if name in self else default  # noqa: SIM401

    def tree_flatten(self) -> tuple[list[object], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], outputs: Iterable[object]) -> Self:
        return cls(zip(names, outputs, strict=True))


def gather_outputs(outputs: Outputs, with_one_more: dict[str, Shapes], size: int) -> Outputs:
    whole = _WholeOutputs({name: _gather(one, with_one_more[name], size) for name, one in outputs.items()})
    # It has the same keys and values, which a TypedDict cannot say of a subclass.
    return cast(Outputs, whole)

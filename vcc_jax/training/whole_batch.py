"""Gives each device the whole (micro)batch, for loss terms in which examples interact."""

from collections.abc import Iterable
from typing import Self, cast

import jax
import numpy as np

from vcc_jax.batches.batch import Outputs
from vcc_jax.errors import UserError
from vcc_jax.runtime.devices import AXIS, Tree

Shapes = list[tuple[int, ...]]  # Of a tree's leaves.


def shapes_of(tree: object) -> Shapes:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _example_axes(tree: object, with_one_more: Shapes) -> list[dict[int, int]]:
    """For each leaf, the axes that grow with the batch and by how much. A length alone could be chance."""
    return [
        {axis: after[axis] - length for axis, length in enumerate(before) if after[axis] != length}
        for before, after in zip(shapes_of(tree), with_one_more, strict=True)
    ]


def gather(tree: Tree, with_one_more: Shapes, size: int) -> Tree:
    """All devices' examples in the batch's order, without the padding that follows the first `size`.

    `with_one_more` are the shapes that the tree would have if this device had one more example.
    """
    leaves, structure = jax.tree.flatten(tree)
    for place, axes in enumerate(_example_axes(tree, with_one_more)):
        for axis in axes:
            joined = jax.lax.all_gather(leaves[place], AXIS, axis=axis, tiled=True)
            leaves[place] = jax.lax.slice_in_dim(joined, 0, size, axis=axis)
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
    whole = _WholeOutputs()
    for name, output in outputs.items():
        growth = [list(axes.values()) for axes in _example_axes(output, with_one_more[name])]
        is_joinable = all(rows in ([], [1]) for rows in growth)
        whole[name] = gather(output, with_one_more[name], size) if is_joinable else _Unjoinable()
    return cast(
        Outputs, whole
    )  # It has the same keys and values, which a TypedDict cannot say of a subclass.

"""Gives each device the whole (micro)batch, for loss terms in which examples interact."""

from typing import Any, NoReturn

import jax
import numpy as np

from vcc_jax.data.batch import Outputs
from vcc_jax.errors import UserError
from vcc_jax.training.devices import AXIS

Shapes = list[tuple[int, ...]]  # Of a tree's leaves.


def shapes_of(tree: Any) -> Shapes:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _example_axes(tree: Any, with_one_more: Shapes) -> list[dict[int, int]]:
    """For each leaf, the axes that grow with the batch and by how much. A length alone could be chance."""
    return [
        {
            axis: after - before
            for axis, (before, after) in enumerate(zip(*pair, strict=True))
            if after != before
        }
        for pair in zip(shapes_of(tree), with_one_more, strict=True)
    ]


def gather(tree: Any, with_one_more: Shapes, size: int) -> Any:
    """All devices' examples in the batch's order, without the padding that follows the first `size`.

    `with_one_more` are the shapes that the tree would have if this device had one more example.
    """
    leaves, structure = jax.tree.flatten(tree)
    for place, axes in enumerate(_example_axes(tree, with_one_more)):
        for axis in axes:
            joined = jax.lax.all_gather(leaves[place], AXIS, axis=axis, tiled=True)
            leaves[place] = jax.lax.slice_in_dim(joined, 0, size, axis=axis)
    return jax.tree.unflatten(structure, leaves)


class _WholeOutputs(dict[str, Any]):
    """It explains why an output is missing that could not be joined."""

    unjoinable: tuple[str, ...] = ()

    def __missing__(self, name: str) -> NoReturn:
        if name not in self.unjoinable:
            raise KeyError(name)
        raise UserError(
            f"The output {name!r} cannot be joined across devices, because it does not have one row for each "
            "example. Return it with the examples on one axis, or declare the term with per_example=True."
        )


jax.tree_util.register_pytree_node(
    _WholeOutputs,
    lambda outputs: (list(outputs.values()), tuple(outputs)),
    lambda names, values: dict(zip(names, values, strict=True)),
)


def gather_outputs(outputs: Outputs, with_one_more: dict[str, Shapes], size: int) -> Outputs:
    whole = _WholeOutputs()
    for name, output in outputs.items():
        if all(list(axes.values()) in ([], [1]) for axes in _example_axes(output, with_one_more[name])):
            whole[name] = gather(output, with_one_more[name], size)
        else:
            whole.unjoinable += (name,)
    return whole

"""One node of a graph block: its distance to every candidate, and the neighbours that each distance picks."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vcc_jax.errors import UserError
from vcc_jax.inference.cells import Extent
from vcc_jax.ops.distances import Graph, Matrix, attention_distances, feature_distances, map_rows
from vcc_jax.ops.elementwise import safe_divide
from vcc_jax.ops.neighbours import nearest


class Reach(NamedTuple):
    distances: Float[np.ndarray, "rows columns"]  # Over the candidates' grid.
    neighbours: Int[np.ndarray, " k"]  # Candidates, in row order.


@dataclasses.dataclass(frozen=True)
class NodeView:
    block: int
    grid: tuple[int, int]
    extent: Extent  # Of the nodes, and of the candidates.
    node: int
    by_distance: dict[str, Reach]  # "feature", then "attention" and "fused" if the graph has attention.


def _normalised_row(kind: Callable[[Graph], Matrix], graph: Graph, node: Array) -> Float[Array, " m"]:
    """Scaled by the range of the whole matrix, which is never in memory at once."""
    lows, highs = map_rows(lambda block, _: (kind(block).min(-1), kind(block).max(-1)), graph)
    attention = None if graph.node_attention is None else graph.node_attention[:, node, None]
    row = kind(dataclasses.replace(graph, nodes=graph.nodes[:, node, None], node_attention=attention))[0, 0]
    return safe_divide(row - lows.min(), highs.max() - lows.min())


@jax.jit
def _reaches(graph: Graph, node: Array, alpha: Array) -> dict[str, tuple[Array, Array]]:
    graph = jax.tree.map(lambda values: values[None], graph)
    assert graph.neighbours is not None
    used, feature = graph.neighbours[0, node], _normalised_row(feature_distances, graph, node)
    if graph.node_attention is None:
        return {"feature": (feature, used)}
    attention = _normalised_row(attention_distances, graph, node)
    picked = nearest(jnp.stack([feature, attention])[None], len(used), graph.dilation)[0]
    return {
        "feature": (feature, picked[0]),
        "attention": (attention, picked[1]),
        "fused": (feature + alpha * attention, used),
    }


def view_node(
    graphs: Sequence[Graph], extents: Sequence[Extent], block: int | None, x: float, y: float, alpha: float
) -> NodeView:
    """Of one image's graphs. `x` and `y` are in pixels of the canvas.

    The default block is the first whose candidates are its nodes, unpooled.
    """
    if block is None:
        block = next((place for place, one in enumerate(graphs) if len(one.nodes) == len(one.candidates)), 0)
    if not 0 <= block < len(graphs):
        raise UserError(f"--block is {block}, but the model has the blocks 0 to {len(graphs) - 1}.")
    graph = graphs[block]
    rows, columns = graph.grid
    node = extents[block].nearest_cell(graph.grid, x, y)
    pooling = math.isqrt(len(graph.nodes) // len(graph.candidates))
    found = jax.device_get(_reaches(graph, node, alpha))
    by_distance = {
        name: Reach(found[name][0].reshape(rows // pooling, columns // pooling), found[name][1])
        for name in ("feature", "attention", "fused")
        if name in found
    }
    return NodeView(block, graph.grid, extents[block], node, by_distance)

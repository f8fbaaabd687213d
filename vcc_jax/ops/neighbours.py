"""Dilated k-nearest neighbours over fused distances, and the max over them."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vcc_jax.ops.distances import Graph, Matrix, feature_distances, map_normalised, map_rows


def nearest(distances: Matrix, k: int, dilation: int) -> Int[Array, "b rows k"]:
    """Every `dilation`-th of the nearest candidates. With too few, dilation gives way first, then k."""
    available = distances.shape[-1]
    dilation, k = max(1, min(dilation, available // k)), min(k, available)
    return jax.lax.top_k(-distances, (k - 1) * dilation + 1)[1][..., ::dilation]


@functools.partial(jax.jit, static_argnames=("k", "dilation"))
def find_neighbours(
    graph: Graph,
    k: int,
    dilation: int,
    alpha: Float[Array, ""] | float = 0.0,
    offset: Float[Array, "n m"] | None = None,
) -> Int[Array, "b n k"]:
    """Under norm(D_f) + alpha * norm(D_a) if the graph has attention, else under D_f + offset."""
    graph, alpha = jax.lax.stop_gradient((graph, alpha))
    if graph.node_attention is not None:
        return map_normalised(lambda d_f, d_a: nearest(d_f + alpha * d_a, k, dilation), graph)[0]

    def on_block(block: Graph, rows: Int[Array, " rows"]) -> Int[Array, "b rows k"]:
        return nearest(feature_distances(block) + (0 if offset is None else offset[rows]), k, dilation)

    return map_rows(on_block, graph)


def plain_neighbour_max(
    candidates: Float[Array, "b m c"], neighbours: Int[Array, "b n k"]
) -> Float[Array, "b n c"]:
    return jax.vmap(lambda rows, index: rows[index])(candidates, neighbours).max(2)


def _rows(candidates: Float[Array, "b m c"], index: Int[Array, "b n"]) -> Float[Array, "b n c"]:
    return jax.vmap(lambda rows, picks: rows.at[picks].get(mode="promise_in_bounds"))(candidates, index)


@jax.custom_vjp
def _neighbour_max(
    candidates: Float[Array, "b m c"], neighbours: Int[Array, "b n k"]
) -> Float[Array, "b n c"]:
    return functools.reduce(
        jnp.maximum, (_rows(candidates, index) for index in jnp.moveaxis(neighbours, -1, 0))
    )


def _forward(candidates: Array, neighbours: Array) -> tuple[Array, tuple[Array, Array]]:
    best = _neighbour_max(candidates, neighbours)
    winner = jnp.zeros(best.shape, neighbours.dtype)
    for index in jnp.moveaxis(neighbours, -1, 0)[::-1]:
        winner = jnp.where(_rows(candidates, index) == best, index[..., None], winner)
    return best, (candidates, winner)


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None]:
    candidates, winner = saved
    b, m, c = candidates.shape
    flat = (jnp.arange(b)[:, None, None] * m + winner) * c + jnp.arange(c)
    total = (
        jnp.zeros(b * m * c, gradient.dtype).at[flat.ravel()].add(gradient.ravel(), mode="promise_in_bounds")
    )
    return total.reshape(b, m, c), None


_neighbour_max.defvjp(_forward, _backward)
neighbour_max = jax.jit(_neighbour_max)

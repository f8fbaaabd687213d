"""Scaling and resampling of one-channel maps. A resampling is a matrix for each axis."""

import jax
import jax.numpy as jnp
import numpy as np
from einops import repeat
from jaxtyping import Array, Float, Int

from vcc_jax.ops.elementwise import safe_divide

Maps = Float[Array, "b h w"]
Weights = Float[np.ndarray, "new old"]
PIXELS = (1, 2)


def minmax(maps: Maps) -> Maps:
    """Each map from 0 to 1. A flat one becomes 0."""
    low = maps.min(PIXELS, keepdims=True)
    return safe_divide(maps - low, maps.max(PIXELS, keepdims=True) - low)


def to_peak(maps: Maps) -> Maps:
    return safe_divide(maps, maps.max(PIXELS, keepdims=True))


def to_density(maps: Maps) -> Maps:
    return safe_divide(maps, maps.sum(PIXELS, keepdims=True))


def enlarge(maps: Float[Array, "b h w *c"], factor: int) -> Float[Array, "b h*factor w*factor *c"]:
    """Nearest-neighbour resizing."""
    return repeat(maps, "b h w ... -> b (h i) (w j) ...", i=factor, j=factor)


def resample(maps: Maps, rows: Weights | Array, columns: Weights | Array) -> Float[Array, "b new_h new_w"]:
    rows, columns = jnp.asarray(rows, maps.dtype), jnp.asarray(columns, maps.dtype)
    return jnp.einsum("bhw,ih,jw->bij", maps, rows, columns, precision=jax.lax.Precision.HIGHEST)


def corner_weights(old: int, new: int) -> Weights:
    """The weights of bilinear resizing, with the corner pixels aligned."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)))


def enlarge_to(maps: Maps, size: tuple[int, ...]) -> Maps:
    return resample(maps, *map(corner_weights, maps.shape[1:], size))


def area_weights(old: int, new: int) -> Weights:
    """The share of each old pixel that lies in each new cell, so that totals are kept."""
    edges = np.linspace(0, old, new + 1)[:, None] - np.arange(old)
    return np.diff(np.clip(edges, 0, 1), axis=0)


def cell_means(maps: Maps, grid: tuple[int, ...]) -> Float[Array, "b rows columns"]:
    """The mean of each cell of a grid that tiles the map."""
    totals = map(area_weights, maps.shape[1:], grid)
    return resample(maps, *(own / own.sum(1, keepdims=True) for own in totals))


def cells_of(
    fixations: Float[Array, "b f 3"], size: tuple[int, ...]
) -> tuple[Int[Array, "b f"], Int[Array, "b f"]]:
    """The row and column of each fixation on a grid over the canvas."""
    height, width = size
    rows = jnp.floor(fixations[..., 1] * height).astype(int)
    columns = jnp.floor(fixations[..., 0] * width).astype(int)
    return jnp.clip(rows, 0, height - 1), jnp.clip(columns, 0, width - 1)


def sum_on_grid(fixations: Float[Array, "b f 3"], values: Float[Array, "b f"], size: tuple[int, ...]) -> Maps:
    """Each cell's total of its fixations' values."""
    examples = jnp.arange(len(fixations))[:, None]
    grid = jnp.zeros((len(fixations), *size), values.dtype)
    return grid.at[examples, *cells_of(fixations, size)].add(values)

"""Square patches of a map, laid out for matmuls."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.ops.cpu.fusion import unfused
from vcc_jax.ops.plain import take_rows

# Patches are several times as large as their map, so a large batch is worked through in parts.
_ENTRIES_AT_ONCE = 2**25


def patches(x: Float[Array, "b h w c"], size: int, stride: int, margin: int) -> Float[Array, "size*size n c"]:
    """A patch for each `stride` x `stride` cell, starting `margin` before it. Zero beyond the map's edge."""
    b, h, w, c = x.shape

    def along(length: int) -> Array:
        return jnp.arange(size)[:, None] + stride * jnp.arange(math.ceil(length / stride)) - margin

    rows, columns = along(h)[:, None, None, :, None], along(w)[None, :, None, None, :]
    inside = (rows >= 0) & (rows < h) & (columns >= 0) & (columns < w)
    places = jnp.where(inside, (jnp.arange(b)[:, None, None] * h + rows) * w + columns, -1)
    flat = unfused(places.reshape(-1))
    found = take_rows(unfused(x).reshape(-1, c), jnp.maximum(flat, 0))
    return unfused(jnp.where(flat[:, None] >= 0, found, 0)).reshape(size * size, -1, c)


def windows(x: Float[Array, "b h w c"], size: int, stride: int) -> Float[Array, "n size*size*c"]:
    """What a convolution reads for each of its outputs. A window's row is copied whole, so c may be small."""
    b, h, w, c = x.shape
    padded = unfused(jnp.pad(x, ((0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0))))
    rows = jnp.arange(b)[:, None, None, None] * padded.shape[1] + jnp.arange(0, h, stride)[:, None, None]
    starts = ((rows + jnp.arange(size)) * padded.shape[2] + jnp.arange(0, w, stride)[:, None]) * c
    layout = jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    found = jax.lax.gather(
        padded.ravel(), unfused(starts.reshape(-1, 1)), layout, (size * c,), mode="promise_in_bounds"
    )
    return unfused(found).reshape(-1, size * size * c)


def _in_parts(batches: tuple[Array, ...], entries: int) -> tuple[Array, ...]:
    """Each batch as (parts, size, ...), in the largest equal parts that fit."""
    images, most = len(batches[0]), max(1, _ENTRIES_AT_ONCE // entries)
    size = max(size for size in range(1, min(images, most) + 1) if images % size == 0)
    return tuple(batch.reshape(-1, size, *batch.shape[1:]) for batch in batches)


def map_parts(
    function: Callable[[Array], Array], batch: Float[Array, "b ..."], entries: int
) -> Float[Array, "b ..."]:
    """`function(batch)`, for one that treats images apart and holds `entries` numbers for each."""
    (parts,) = _in_parts((batch,), entries)
    if len(parts) == 1:
        return function(batch)
    results = jax.lax.map(function, parts)
    return results.reshape(len(batch), *results.shape[2:])


def sum_parts(
    function: Callable[..., Array], batches: tuple[Float[Array, "b ..."], ...], entries: int
) -> Array:
    """`function(*batches)`, for one that sums over the images and holds `entries` numbers for each."""
    parts = _in_parts(batches, entries)
    if len(parts[0]) == 1:
        return function(*batches)
    start = jnp.zeros_like(jax.eval_shape(function, *(part[0] for part in parts)))
    return jax.lax.scan(lambda total, part: (total + function(*part), None), start, parts)[0]

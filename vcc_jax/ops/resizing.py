"""Bilinear resizing of square images, as a weighted sum of the few old pixels around each new one.

`jax.image.resize` gives the same values, but multiplies by whole matrices. That is several times slower on a
CPU, and XLA's GPU compiler fails on some of those products.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vcc_jax.ops.platform import materialise


def _taps(old: int, new: int) -> tuple[Int[np.ndarray, "taps new"], Float[np.ndarray, "taps new"]]:
    """The old pixels that each new one reads, and their weights. Shrinking widens the reach, against aliasing."""
    centres, reach = (np.arange(new) + 0.5) * old / new - 0.5, max(1, old / new)
    places = np.floor(centres - reach).astype(np.int32) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    weights = np.maximum(0, 1 - np.abs(places - centres) / reach) * ((places >= 0) & (places < old))
    return places, weights / weights.sum(0)


def _along(x: Float[Array, "..."], axis: int, size: int) -> Float[Array, "..."]:
    """`axis` counts from the end."""
    places, weights = _taps(x.shape[axis], size)
    weights = weights.reshape(*weights.shape, *[1] * (-axis - 1)).astype(x.dtype)
    terms = (jnp.take(x, at, axis, mode="clip") * share for at, share in zip(places, weights, strict=True))
    return materialise(functools.reduce(jnp.add, terms))


@functools.partial(jax.jit, static_argnames="size")
def resize_squares(images: Float[Array, "*b side side c"], size: int) -> Float[Array, "*b size size c"]:
    return images if size == images.shape[-2] else _along(_along(materialise(images), -2, size), -3, size)

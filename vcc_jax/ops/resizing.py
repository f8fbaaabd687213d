"""Bilinear resizing of square images."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vcc_jax.ops.platform import materialise


def _stretched(x: Float[Array, "..."], axis: int, size: int) -> Float[Array, "..."]:
    """Each new pixel lies between two old ones. `axis` counts from the end."""
    old = x.shape[axis]
    places = np.clip((np.arange(size) + 0.5) * old / size - 0.5, 0, old - 1)
    before = np.floor(places).astype(np.int32)
    first, second = (jnp.take(x, each, axis, mode="clip") for each in (before, before + 1))
    share = jnp.asarray(places - before, x.dtype).reshape(size, *[1] * (-axis - 1))
    return materialise(first + share * (second - first))


@functools.partial(jax.jit, static_argnames="size")
def resize_squares(images: Float[Array, "*b side side c"], size: int) -> Float[Array, "*b size size c"]:
    """As `jax.image.resize`, which multiplies by whole matrices and so enlarges ten times more slowly."""
    if size <= images.shape[-2]:
        return jax.image.resize(images, (*images.shape[:-3], size, size, images.shape[-1]), "bilinear")
    return _stretched(_stretched(materialise(images), -2, size), -3, size)

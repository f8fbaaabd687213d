"""Pooling over squares."""

import jax.numpy as jnp
from einops import reduce
from jaxtyping import Array, Float


def pool(x: Float[Array, "b h w *c"], size: int, how: str) -> Float[Array, "b h/size w/size *c"]:
    """`how` is "mean" or "max"."""
    return x if size == 1 else reduce(x, "b (h i) (w j) ... -> b h w ...", how, i=size, j=size)


def overlapping_max_pool(x: Float[Array, "b h w c"]) -> Float[Array, "b h/2 w/2 c"]:
    """The 3x3 maximum at stride 2, padded by 1."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-jnp.inf)
    x = jnp.maximum(jnp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return jnp.maximum(jnp.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])

"""Pooling over non-overlapping squares."""

from einops import reduce
from jaxtyping import Array, Float


def pool(x: Float[Array, "b h w *c"], size: int, how: str) -> Float[Array, "b h/size w/size *c"]:
    """`how` is "mean" or "max"."""
    return x if size == 1 else reduce(x, "b (h i) (w j) ... -> b h w ...", how, i=size, j=size)

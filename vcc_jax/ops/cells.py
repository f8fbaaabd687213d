"""Fits a feature map to another grid of cells."""

import jax
from jaxtyping import Array, Float

from vcc_jax.errors import UserError
from vcc_jax.ops.maps import enlarge
from vcc_jax.ops.pooling import pool


def whole_cells(x: Float[Array, "b h w c"], size: int) -> Float[Array, "b _ _ c"]:
    """Without the last rows and columns that fill no square of `size`, as PyTorch drops them."""
    rows, columns = x.shape[1] // size, x.shape[2] // size
    if not rows or not columns:
        raise UserError(
            "The image is too small for this backbone, which needs 32 px a side. "
            "Raise data.image_size or, for bags, input.patch_size."
        )
    return x[:, : rows * size, : columns * size]


def on_grid(x: Float[Array, "b h w *c"], grid: tuple[int, ...]) -> Float[Array, "b rows columns *c"]:
    """By a whole factor, cells are repeated or averaged. By any other, they are interpolated."""
    (height, width), (rows, columns) = x.shape[1:3], grid
    finer, coarser = rows // height, height // rows
    if (finer * height, finer * width) == (rows, columns):
        return enlarge(x, finer)
    if (coarser * rows, coarser * columns) == (height, width):
        return pool(x, coarser, "mean")
    return jax.image.resize(x, (len(x), rows, columns, *x.shape[3:]), "bilinear")

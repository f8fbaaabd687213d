"""XLA's own operations: what accelerators run, and what the CPU's kernels build on and are tested against."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def plain_conv(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c/groups d"], stride: int = 1, groups: int = 1
) -> Float[Array, "b h/stride w/stride d"]:
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, feature_group_count=groups
    )


def plain_smallest(values: Float[Array, "*rows m"], count: int) -> Int[Array, "*rows count"]:
    """The places of each row's smallest values, in rising order of value. Equal values go by their place."""
    return jax.lax.top_k(-values, count)[1]


def take_rows(table: Float[Array, "m c"], places: Int[Array, "*n"]) -> Float[Array, "*n c"]:
    """`table[places]` for places that lie in range. Without the checks, it fuses and vectorises."""
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def plain_winners(rows: Float[Array, "m c"], places: Int[Array, "k n"]) -> Int[Array, "n c"]:
    """For each channel, the first of the k places that holds the largest value.

    It does not look for a known maximum: XLA may compute `rows` twice, and round them differently.
    """
    return jnp.take_along_axis(places.T, take_rows(rows, places).argmax(0), 1)

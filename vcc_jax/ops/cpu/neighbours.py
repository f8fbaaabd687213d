"""Which neighbour holds each maximum, in a form that XLA's CPU backend fuses and vectorises."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vcc_jax.ops.cpu.fusion import unfused
from vcc_jax.ops.plain import take_rows


def cpu_winners(
    rows: Float[Array, "m c"], places: Int[Array, "k n"], maxima: Float[Array, "n c"]
) -> Int[Array, "n c"]:
    """As `plain_winners`. `rows` must be `unfused`: made anew in a fusion, they could round off `maxima`."""
    # Were the same table read again, XLA would share the k gathers, and so write them all out.
    negated = unfused(-rows)
    winners = jnp.broadcast_to(places[-1, :, None], maxima.shape)
    for one in reversed(list(places)[:-1]):
        winners = jnp.where(take_rows(negated, one) == -maxima, one[:, None], winners)
    return winners

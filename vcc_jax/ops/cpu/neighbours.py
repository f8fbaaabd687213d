"""The nearest neighbours, and the one that holds each maximum, in forms that XLA's CPU backend vectorises."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vcc_jax.ops.cpu.fusion import unfused
from vcc_jax.ops.platform import plain_smallest, take_rows

_FEWEST_ENTRIES = 2**15  # Below this, the tournament is not worth compiling.

# Each group's least value that is not taken yet, and the value and place that were taken last.
State = tuple[Float[Array, "groups n"], Float[Array, " n"], Int[Array, " n"]]


def _first_minimum(x: Float[Array, "few n"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """min and argmin over the first axis, in a form that XLA vectorises along n."""

    def lesser(old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (new[0] < old[0]) | ((new[0] == old[0]) & (new[1] < old[1]))
        return jnp.where(wins, new[0], old[0]), jnp.where(wins, new[1], old[1])

    places = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
    return jax.lax.reduce((x, places), (jnp.array(jnp.inf, x.dtype), jnp.int32(0)), lesser, (0,))


def _tournament(values: Float[Array, "n m"], count: int) -> Int[Array, "n count"]:
    """Each row is cut into sqrt(m) groups. A round takes the least of their minima, and renews that one.

    XLA's own top_k on a CPU works through one row at a time, with a heap. This advances all rows together.
    """
    n, m = values.shape
    width = math.isqrt(m - 1) + 1
    groups = math.ceil(m / width)
    padded = jnp.pad(values, ((0, 0), (0, groups * width - m)), constant_values=jnp.inf)
    members = unfused(padded.reshape(-1, width))

    def take_next(state: State, _round: None) -> tuple[State, Array]:
        minima, last_value, last_place = state
        value, group = _first_minimum(minima)
        rivals = unfused(unfused(take_rows(members, jnp.arange(n) * groups + group)).T)
        places = group * width + jnp.arange(width)[:, None]

        def after(value: Array, place: Array) -> Float[Array, "width n"]:
            return jnp.where((rivals > value) | ((rivals == value) & (places > place)), rivals, jnp.inf)

        place = group * width + _first_minimum(after(last_value, last_place))[1]
        successor, _ = _first_minimum(after(value, place))
        return (jnp.where(jnp.arange(groups)[:, None] == group, successor, minima), value, place), place

    minima = unfused(members.min(-1).reshape(n, groups).T)
    start = minima, jnp.full(n, -jnp.inf, values.dtype), jnp.zeros(n, jnp.int32)
    return jax.lax.scan(take_next, start, length=count)[1].T


def cpu_smallest(values: Float[Array, "*rows m"], count: int) -> Int[Array, "*rows count"]:
    """As `plain_smallest`, for finite values. Others give some valid place."""
    if values.size < _FEWEST_ENTRIES:
        return plain_smallest(values, count)
    return _tournament(values.reshape(-1, values.shape[-1]), count).reshape(*values.shape[:-1], count)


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

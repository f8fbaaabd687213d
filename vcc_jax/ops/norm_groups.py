"""`train.norm_group`: batch normalisation within fixed groups of examples, however devices share them out."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

from vcc_jax.ops.elementwise import per_example, safe_divide, widen
from vcc_jax.ops.normalisation import Activations, Channels, Moments, Valid, batch_norm


class NormGroups(NamedTuple):
    """Each `size` consecutive examples of the batch are a group."""

    size: int
    rows: int  # Of the batch on each device. A longer array holds several views of them, one after the other.
    axis: str | None  # Of the devices, if there are several.

    @property
    def span_devices(self) -> bool:
        return self.axis is not None and self.rows % self.size > 0


def _membership(groups: NormGroups, length: int) -> Bool[Array, "length groups"]:
    view, place = jnp.divmod(jnp.arange(length), groups.rows)
    places = groups.rows
    if groups.axis is not None and groups.span_devices:
        place += jax.lax.axis_index(groups.axis) * groups.rows
        places *= jax.lax.axis_size(groups.axis)
    per_view = math.ceil(places / groups.size)
    count = per_view * math.ceil(length / groups.rows)
    return (view * per_view + place // groups.size)[:, None] == jnp.arange(count)


def _in_any_groups(
    x: Activations, real: Bool[Array, " b"], groups: NormGroups, axes: tuple[str, ...], epsilon: float
) -> tuple[Activations, Moments]:
    """The standardised values, and for each row its group's moments."""
    member = _membership(groups, len(x))[..., None]
    cells = widen(jnp.where(per_example(real, x), x, 0)).reshape(len(x), -1, x.shape[-1])

    def over_group(values: Float[Array, "b c"]) -> Float[Array, "b c"]:
        totals = jax.lax.psum(jnp.where(member & real[:, None, None], values[:, None], 0).sum(0), axes)
        return jnp.where(member, totals, 0).sum(1)

    samples = jnp.maximum(over_group(jnp.full((len(x), 1), cells.shape[1], cells.dtype)), 1)
    mean = over_group(cells.sum(1)) / samples
    centred = cells - mean[:, None]
    variance = over_group((centred**2).sum(1)) / samples
    standard = centred * jax.lax.rsqrt(variance + epsilon)[:, None]
    return standard.reshape(x.shape), Moments(mean, variance, samples)


@functools.partial(jax.jit, static_argnames=("axes", "groups", "epsilon"))
def normalise(
    x: Activations,
    scale: Channels,
    bias: Channels,
    valid: Valid,
    axes: tuple[str, ...],
    groups: NormGroups | None,
    epsilon: float,
) -> tuple[Activations, Channels, Channels]:
    """Also gives the mean and the unbiased variance. With groups, they are averaged over this device's."""
    if groups is not None and not groups.span_devices:
        axes = tuple(axis for axis in axes if axis != groups.axis)
    if groups is None or (len(x) == groups.size and not groups.span_devices):
        y, found = batch_norm(x, scale, bias, valid, axes, epsilon)
        return y, found.mean, found.unbiased_variance

    if groups.span_devices or len(x) % groups.size:
        real = jnp.ones(len(x), bool) if valid is None else valid
        standard, found = _in_any_groups(x, real, groups, axes, epsilon)
        y = (standard * scale + bias).astype(x.dtype)
    else:
        cut = functools.partial(rearrange, pattern="(g n) ... -> g n ...", n=groups.size)
        parts, real = cut(x), cut(jnp.ones(len(x), bool) if valid is None else valid)
        each = functools.partial(batch_norm, axes=axes, epsilon=epsilon)
        y, found = jax.vmap(each, (0, None, None, 0))(parts, scale, bias, None if valid is None else real)
        y, found, real = y.reshape(x.shape), found._replace(samples=found.samples[:, None]), real.any(1)

    # A bag counts if any of its patches does, and those are an axis other than the devices'.
    counted = jax.lax.psum(real.astype(jnp.int32), tuple(axis for axis in axes if axis != groups.axis)) > 0
    shares = safe_divide(counted.astype(found.mean.dtype), counted.sum(dtype=found.mean.dtype))[:, None]
    moments = (shares * found.mean).sum(0), (shares * found.unbiased_variance).sum(0)
    return y, *jax.lax.stop_gradient(moments)

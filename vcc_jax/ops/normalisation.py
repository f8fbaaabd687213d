"""Batch normalisation over the real examples of all devices."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vcc_jax.ops.elementwise import per_example, widen


class Moments(NamedTuple):
    mean: Float[Array, " c"]
    variance: Float[Array, " c"]  # Biased.
    count: Float[Array, ""]


def _total(x: Float[Array, "b ... c"], valid: Bool[Array, " b"] | None, axes: tuple[str, ...]) -> Array:
    kept = x if valid is None else jnp.where(per_example(valid, x), x, 0)
    return jax.lax.psum(kept.reshape(-1, x.shape[-1]).sum(0), axes)


def moments(x: Float[Array, "b ... c"], valid: Bool[Array, " b"] | None, axes: tuple[str, ...]) -> Moments:
    """Totals and counts are summed over the named axes: a mean of means would weigh padding."""
    x = widen(x)
    examples = jnp.asarray(len(x) if valid is None else valid.sum(), x.dtype)
    count = jnp.maximum(jax.lax.psum(examples, axes) * math.prod(x.shape[1:-1]), 1)
    mean = _total(x, valid, axes) / count
    return Moments(mean, _total((x - mean) ** 2, valid, axes) / count, count)


@jax.jit
def standardise(
    x: Float[Array, "b ... c"],
    mean: Float[Array, " c"],
    variance: Float[Array, " c"],
    scale: Float[Array, " c"],
    bias: Float[Array, " c"],
    epsilon: float,
) -> Float[Array, "b ... c"]:
    return ((x - mean) * (scale * jax.lax.rsqrt(variance + epsilon)) + bias).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("axes", "epsilon"))
def batch_norm(
    x: Float[Array, "b ... c"],
    scale: Float[Array, " c"],
    bias: Float[Array, " c"],
    valid: Bool[Array, " b"] | None,
    axes: tuple[str, ...],
    epsilon: float,
) -> tuple[Float[Array, "b ... c"], Moments]:
    found = moments(x, valid, axes)
    return standardise(x, found.mean, found.variance, scale, bias, epsilon), jax.lax.stop_gradient(found)

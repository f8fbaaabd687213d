"""Batch normalisation over the real examples of all devices, in two passes over the activations each way."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vcc_jax.ops.elementwise import per_example, widen
from vcc_jax.ops.platform import materialise, uses_cpu_kernels
from vcc_jax.ops.reductions import two_sums

Activations = Float[Array, "b ... c"]
Channels = Float[Array, " c"]
Valid = Bool[Array, " b"] | None


class Moments(NamedTuple):
    mean: Channels
    variance: Channels  # Biased.
    samples: Float[Array, ""]

    @property
    def unbiased_variance(self) -> Channels:
        return self.variance * self.samples / jnp.maximum(self.samples - 1, 1)


class Saved(NamedTuple):
    """For the backward pass."""

    x: Activations
    scale: Channels
    valid: Valid
    moments: Moments
    inverse: Channels  # Of the standard deviation.


def _real(x: Activations, valid: Valid) -> Activations:
    return x if valid is None else jnp.where(per_example(valid, x), x, 0)


def _rows(x: Activations) -> Float[Array, "n c"]:
    return widen(x).reshape(-1, x.shape[-1])


def _moments(x: Activations, valid: Valid, axes: tuple[str, ...]) -> Moments:
    """Totals and counts are summed over the named axes: a mean of means would weigh padding."""
    rows = _rows(_real(x, valid))
    examples = jnp.asarray(len(x) if valid is None else valid.sum(), rows.dtype)
    total, squares, examples = jax.lax.psum((*two_sums(rows, rows * rows, (0,)), examples), axes)
    count = jnp.maximum(examples * math.prod(x.shape[1:-1]), 1)
    mean = total / count
    if x.ndim > 2:
        return Moments(mean, jnp.maximum(squares / count - mean * mean, 0), count)
    # A head's few examples can be nearly equal, and their squares would cancel.
    return Moments(mean, jax.lax.psum((_real(rows - mean, valid) ** 2).sum(0), axes) / count, count)


def _scaled(x: Activations, mean: Channels, gain: Channels, bias: Channels) -> Activations:
    return ((x - materialise(mean)) * materialise(gain) + bias).astype(x.dtype)


@functools.partial(jax.jit, static_argnames="epsilon")
def standardise(
    x: Activations, mean: Channels, variance: Channels, scale: Channels, bias: Channels, epsilon: float
) -> Activations:
    return _scaled(x, mean, scale * jax.lax.rsqrt(variance + epsilon), bias)


def _settled(*vectors: Channels) -> tuple[Channels, ...]:
    """Computed once. On an accelerator that takes one launch for all, where XLA would spread them over several."""
    if uses_cpu_kernels():
        return tuple(map(materialise, vectors))
    return tuple(jax.lax.optimization_barrier(jnp.stack(vectors)))


def _forward(
    x: Activations, scale: Channels, bias: Channels, valid: Valid, axes: tuple[str, ...], epsilon: float
) -> tuple[tuple[Activations, Moments], Saved]:
    mean, variance, samples = _moments(x, valid, axes)
    variance = materialise(variance)
    mean, variance, inverse = _settled(mean, variance, jax.lax.rsqrt(variance + epsilon))
    found = Moments(mean, variance, samples)
    return (_scaled(x, mean, scale * inverse, bias), found), Saved(x, scale, valid, found, inverse)


def _normalised(
    x: Activations, scale: Channels, bias: Channels, valid: Valid, axes: tuple[str, ...], epsilon: float
) -> tuple[Activations, Moments]:
    return _forward(x, scale, bias, valid, axes, epsilon)[0]


def _backward(
    axes: tuple[str, ...], epsilon: float, saved: Saved, gradients: tuple[Activations, Moments]
) -> tuple[Activations, Channels, Channels, None]:
    x, scale, valid, (mean, _, count), inverse = saved
    gradient = _real(gradients[0], valid)
    rows, standard = materialise(_rows(gradient)), (_rows(x) - mean) * inverse
    if x.ndim > 2 and uses_cpu_kernels():  # A CPU sums a product fast only if both factors are in memory.
        to_bias = rows.sum(0)
        to_scale = materialise(((rows * _rows(x)).sum(0) - mean * to_bias) * inverse)
    else:
        to_bias, to_scale = two_sums(rows, rows * standard, (0,))
    all_to_bias, all_to_scale = jax.lax.psum((to_bias, to_scale), axes)
    to_x = (rows - (all_to_bias + standard * all_to_scale) * (1 / count)) * materialise(scale * inverse)
    to_x = materialise(to_x.astype(x.dtype))
    to_x = _real(to_x.reshape(x.shape), valid)
    return to_x, to_scale.astype(scale.dtype), to_bias.astype(scale.dtype), None


_batch_norm = jax.custom_vjp(_normalised, nondiff_argnums=(4, 5))
_batch_norm.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnames=("axes", "epsilon"))
def batch_norm(
    x: Activations, scale: Channels, bias: Channels, valid: Valid, axes: tuple[str, ...], epsilon: float
) -> tuple[Activations, Moments]:
    """The moments carry no gradient, and neither do rows that are not valid."""
    y, found = _batch_norm(x, scale, bias, valid, axes, epsilon)
    return y, jax.lax.stop_gradient(found)

"""Small numerical helpers."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def widen(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32: statistics, distances and losses are never taken in bfloat16."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def per_example(values: Array, like: Array) -> Array:
    """Adds trailing axes to `values` until it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


@jax.jit
@jax.checkpoint  # Keeps only the input for the backward pass.
def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact form, as in PyTorch. Through erf, which is twice as fast as jax.nn.gelu's erfc."""
    wide = widen(x)
    return (0.5 * wide * (1 + jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The square root, with value and gradient 0 where x <= 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def safe_divide(top: Array | float, bottom: Array) -> Array:
    """The quotient, with value and gradient 0 where `bottom` is 0."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


@jax.custom_jvp
def scale_gradient(x: Float[Array, "*shape"], factor: Array | float) -> Float[Array, "*shape"]:
    """The identity, whose gradient is multiplied by `factor`. A negative factor is gradient reversal."""
    return x


@scale_gradient.defjvp
def _scaled_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, factor = primals
    # The value passes through the function again, so that a gradient taken around this one is scaled too.
    return scale_gradient(x, factor), (factor * tangents[0]).astype(x.dtype)

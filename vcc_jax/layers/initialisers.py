"""PyTorch's initial distributions, for kernels whose last axis is the output."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

Initialiser = Callable[[PRNGKeyArray, Sequence[int]], Array]


def _draw(sampler: Callable[..., Array], key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    # Each new size compiles the generator again, so sizes are rounded up to a power of four.
    size = math.prod(shape)
    return sampler(key, (4 ** max(6, math.ceil(math.log(size, 4))),), jnp.float32)[:size].reshape(shape)


def he_normal(key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    return _draw(jax.random.normal, key, shape) * math.sqrt(2 / math.prod(shape[:-1]))


def fan_in_uniform(key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    """The default of PyTorch's convolutions and linear layers."""
    return (2 * _draw(jax.random.uniform, key, shape) - 1) / math.sqrt(math.prod(shape[:-1]))


def small_normal(key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    """What timm gives a transformer."""
    return _draw(jax.random.normal, key, shape) * 0.02


def constant(value: float) -> Initialiser:
    return lambda _, shape: jnp.full(shape, value, jnp.float32)

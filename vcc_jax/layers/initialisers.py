"""PyTorch's initial distributions, for kernels whose last axis is the output."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

Values = Array | np.ndarray
Initialiser = Callable[[PRNGKeyArray, Sequence[int]], Values]


def _draw(sample: Callable[..., np.ndarray], key: PRNGKeyArray, shape: Sequence[int]) -> Values:
    """NumPy draws the numbers, because JAX would compile its generator again for every shape."""

    def on_host(seed: np.ndarray) -> np.ndarray:
        return sample(np.random.default_rng(np.asarray(seed)), tuple(shape), np.float32)

    seed = jax.random.key_data(key)
    if isinstance(seed, jax.core.Tracer):
        result = jax.ShapeDtypeStruct(shape, np.float32)
        return jax.pure_callback(on_host, result, seed, vmap_method="sequential")
    return on_host(np.asarray(seed))


def he_normal(key: PRNGKeyArray, shape: Sequence[int]) -> Values:
    return _draw(np.random.Generator.standard_normal, key, shape) * math.sqrt(2 / math.prod(shape[:-1]))


def fan_in_uniform(key: PRNGKeyArray, shape: Sequence[int]) -> Values:
    """The default of PyTorch's convolutions and linear layers."""
    return (2 * _draw(np.random.Generator.random, key, shape) - 1) / math.sqrt(math.prod(shape[:-1]))


def small_normal(key: PRNGKeyArray, shape: Sequence[int]) -> Values:
    """What timm gives a transformer."""
    return _draw(np.random.Generator.standard_normal, key, shape) * 0.02


def constant(value: float) -> Initialiser:
    return lambda _, shape: np.full(shape, value, np.float32)

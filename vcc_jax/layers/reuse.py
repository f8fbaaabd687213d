"""Marks the arrays of a model that may come from the feature cache, and puts cached ones in their place.

The model is traced in full either way. The compiler drops the work behind an array that was replaced.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from vcc_jax.layers.context import Context

Marked = dict[str, list[Array]]  # The arrays that one pass of the model marked, by their names.


@dataclasses.dataclass(frozen=True)
class _Pass:
    stored: Mapping[str, Array]
    marked: Marked
    trace: object  # An array that is made under a further vmap or remat cannot leave it.


_PASS: ContextVar[_Pass | None] = ContextVar("reusing", default=None)


def reusable(name: str, value: Array) -> Array:
    """Marks an array whose first axis is the examples'. In a bag method, its second must be the patches'.

    It is cached only if it depends on nothing but the pixels and frozen weights.
    """
    active = _PASS.get()
    if active is None or active.trace != get_opaque_trace_state():
        return value
    # The copy sets the readers of the marked array apart from the later layers of the module that made it.
    value = jnp.copy(value)
    active.marked[name].append(value)
    return active.stored[name].astype(value.dtype) if name in active.stored else value


def _is_probed(arguments: Collection[object]) -> bool:
    """Whether Grad-CAM may be taking a gradient inside the module."""
    return any(isinstance(argument, Context) and argument.probe is not None for argument in arguments)


@contextlib.contextmanager
def reusing(parts: Collection[str], stored: Mapping[str, Array]) -> Iterator[Marked]:
    """Wraps one pass of a model. Whatever the submodules at the paths `parts` return is marked too."""

    def mark_results(call: Callable[..., Any], args: Any, kwargs: Any, place: InterceptorContext) -> Any:
        result = call(*args, **kwargs)
        if place.method_name != "__call__" or place.module.scope is None:
            return result
        part = "/".join(place.module.path)
        if part not in parts or _is_probed([*args, *kwargs.values()]):
            return result

        def mark(path: jax.tree_util.KeyPath, leaf: object) -> object:
            return reusable(part + jax.tree_util.keystr(path), leaf) if isinstance(leaf, Array) else leaf

        return jax.tree.map_with_path(mark, result)

    marked: Marked = collections.defaultdict(list)
    token = _PASS.set(_Pass(stored, marked, get_opaque_trace_state()))
    try:
        with nn.intercept_methods(mark_results):
            yield marked
    finally:
        _PASS.reset(token)

"""Tracing and compiling.

Every `train` call and every sweep worker traces the code that is loaded, so nothing stale can run. JAX's
persistent cache, which goes by the traced program, then spares most of the compilation.
"""

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import numpy as np

from vcc_jax.runtime.compilation_cache import trim_cache

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_MOST_TRACES = 64  # A sweep over many shapes must not hold all their programs.
_TRACES: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar("traces", default=None)


@contextlib.contextmanager
def reusing_traces() -> Iterator[None]:
    """The span in which the code is taken not to change, and `traced_once` keeps results. The outermost counts."""
    outer = _TRACES.get()
    token = _TRACES.set({} if outer is None else outer)
    try:
        yield
    finally:
        _TRACES.reset(token)


def traced_once(function: Callable[P, T]) -> Callable[P, T]:
    """`functools.cache` for a function that traces a model or a term. Outside `reusing_traces` it keeps nothing."""

    @functools.wraps(function)
    def reusing(*arguments: P.args, **keywords: P.kwargs) -> T:
        if (traces := _TRACES.get()) is None:
            return function(*arguments, **keywords)
        key = function, arguments, *keywords.items()
        result = traces.pop(key) if key in traces else function(*arguments, **keywords)
        traces[key] = result  # The dict is in the order of last use.
        if len(traces) > _MOST_TRACES:
            del traces[next(iter(traces))]
        return result

    return reusing


class Signature(NamedTuple):
    """The structure, shapes and dtypes of nested arrays, in a form that can be hashed."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]

    @classmethod
    def of(cls, arrays: object) -> Self:
        leaves, structure = jax.tree.flatten(arrays)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def abstract_values(self) -> Any:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves)


@dataclasses.dataclass
class Executable:
    """A pmapped function that is compiled ahead of its call, because pmap itself takes no compiler options."""

    function: jax.stages.Wrapped
    purpose: str  # For the log, such as "the training step".
    compiler_options: dict[str, str | bool] | None = None

    def __post_init__(self) -> None:
        self._by_signature: dict[Signature, jax.stages.Compiled] = {}

    def __call__(self, *arguments: object) -> Any:
        # Across hosts, pmap cannot be compiled ahead.
        return (self.function if jax.process_count() > 1 else self.compiled(*arguments))(*arguments)

    def compiled(self, *arguments: object) -> jax.stages.Compiled:
        signature = Signature.of(arguments)
        if signature not in self._by_signature:
            log.info(f"Compiling {self.purpose}, or loading it from the cache.")
            self._by_signature[signature] = self.function.lower(*arguments).compile(self.compiler_options)
            trim_cache()
        return self._by_signature[signature]

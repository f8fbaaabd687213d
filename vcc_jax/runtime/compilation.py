"""Tracing and compiling.

Every `train` call and every sweep worker traces the code that is loaded, so nothing stale can run. JAX's
persistent cache, which goes by the traced program, then spares most of the compilation.
"""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.runtime.compilation_cache import trim_cache

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# Triton's matmuls add two thirds to the compiling, gain 5% at most, and crash the compiler on some packs.
# Convolutions stay out of command buffers, in which cuDNN fails if the program was not tuned in this process.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
_DETERMINISTIC = "xla_gpu_exclude_nondeterministic_ops"
_COMPILERS = threading.Semaphore(4)  # More would disturb each other's tuning on a GPU.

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


def compiler_options(devices: Sequence[jax.Device], deterministic: bool) -> dict[str, Any]:
    """XLA's options for our own programs on these devices, less any that the user has set in XLA_FLAGS."""
    if devices[0].platform != "gpu":
        return {}
    options = _GPU_OPTIONS | ({_DETERMINISTIC: True} if deterministic else {})
    flags = re.findall(r"--(?:no)?(\w+)", os.environ.get("XLA_FLAGS", ""))
    if jax.process_count() > 1 and deterministic and _DETERMINISTIC not in flags:
        raise UserError(f"On several hosts, deterministic=true also needs XLA_FLAGS=--{_DETERMINISTIC}=true.")
    return {name: value for name, value in options.items() if name not in flags}


@dataclasses.dataclass
class Executable:
    """A pmapped function that is compiled ahead of its call: with options, and beside other work."""

    function: jax.stages.Wrapped
    purpose: str  # For the log, such as "the training step".
    compiler_options: dict[str, Any]

    def __post_init__(self) -> None:
        self._by_signature: dict[Signature, Future[Any]] = {}

    def __call__(self, *arguments: object) -> Any:
        return self.compile_ahead(*arguments).result()(*arguments)

    def compiled(self, *arguments: object) -> jax.stages.Compiled:
        return self.compile_ahead(*arguments).result()

    def compile_ahead(self, *arguments: object) -> Future[Any]:
        """Traces for arguments of these shapes, and leaves the compiling to a thread."""
        signature = Signature.of(arguments)
        if signature not in self._by_signature:
            compiling: Future[Any] = Future()
            if jax.process_count() > 1:  # There pmap cannot be compiled ahead, and does it at its first call.
                compiling.set_result(self.function)
            else:
                log.info(f"Compiling {self.purpose}, or loading it from the cache.")
                lowered = self.function.lower(*arguments)
                # Unlike a pool's threads, a daemon does not make Ctrl-C wait for the compiler.
                threading.Thread(target=self._compile, args=(lowered, compiling), daemon=True).start()
            self._by_signature[signature] = compiling
        return self._by_signature[signature]

    def _compile(self, lowered: jax.stages.Lowered, compiling: Future[Any]) -> None:
        try:
            with _COMPILERS:
                compiled = lowered.compile(self.compiler_options or None)
            trim_cache()
            compiling.set_result(compiled)
        except Exception as error:
            compiling.set_exception(error)

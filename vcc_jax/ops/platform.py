"""Which kernels the code being traced gets: those of `ops/cpu` on a CPU, and the plain forms elsewhere.

`ops/cpu` rests on parts of JAX that change between releases, so it is imported only where it is called.
"""

import contextlib
import functools
import os
from collections.abc import Iterator

import jax

from vcc_jax.errors import choose

# Part of jit's cache key: a function traced for one platform is traced again for another.
_TARGET = jax.make_user_context(None)


def on_cpu() -> bool:
    return (_TARGET.value or jax.default_backend()) == "cpu"


@functools.cache  # A change of mind would not reach the functions that are already traced.
def _wants_tuned_kernels() -> bool:
    return choose({"tuned": True, "plain": False}, os.environ.get("VCC_KERNELS") or "tuned", "VCC_KERNELS")


def uses_cpu_kernels() -> bool:
    return _wants_tuned_kernels() and on_cpu()


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Picks the kernels of `platform`, to lower or export for hardware that is not here."""
    with _TARGET(platform):
        yield


def materialise(x: jax.Array) -> jax.Array:
    """The identity. On a CPU, it keeps XLA from fusing what makes `x` with what uses it."""
    if not uses_cpu_kernels():
        return x
    from vcc_jax.ops.cpu.fusion import unfused

    return unfused(x)

"""Which platform the code being traced is for. Kernels tuned for one must not replace another's."""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.layout import Layout, with_layout_constraint

# Part of jit's cache key: a function traced for one platform is traced again for another.
_TARGET = jax.make_user_context(None)


def on_cpu() -> bool:
    return (_TARGET.value or jax.default_backend()) == "cpu"


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Picks the kernels of `platform`, to lower or export for hardware that is not here."""
    with _TARGET(platform):
        yield


def materialise(x: jax.Array) -> jax.Array:
    """Keeps XLA's CPU backend from fusing what makes `x` with what uses it.

    It does not vectorise some fusions, and it compiles each distinct one anew. It drops
    `optimization_barrier` before it fuses, but honours a layout constraint.
    """
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if on_cpu() and x.ndim else x


def take_rows(table: jax.Array, places: jax.Array) -> jax.Array:
    """`table[places]` for places that lie in range. Without the checks, it fuses and vectorises."""
    return table.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)

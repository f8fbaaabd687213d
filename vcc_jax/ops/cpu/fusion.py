"""XLA's CPU backend does not vectorise some fusions, and it compiles each distinct one anew."""

import jax
from jax.experimental.layout import Layout, with_layout_constraint


def unfused(x: jax.Array) -> jax.Array:
    """A border for fusions. XLA drops `optimization_barrier` before it fuses, but honours a layout."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.ndim else x

"""Any of a model's outputs, by name."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vcc_jax.batches.batch import Outputs, Summary
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.errors import UserError, suggest
from vcc_jax.layers.context import Context
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.forward import BAG_FIELDS
from vcc_jax.runtime.method import Method, Variables


def all_outputs(
    method: Method, variables: Variables, examples: DeviceExamples, summary: Summary | None
) -> Outputs:
    """A `Compute` that also gives what only loss terms need. Each example gets its own copy of a scalar."""

    def for_the_host(values: Array) -> Array:
        values = jnp.asarray(values)
        values = widen(values) if jnp.issubdtype(values.dtype, jnp.floating) else values
        return values if values.ndim else jnp.broadcast_to(values, examples["valid"].shape)

    outputs = method.predict(variables, examples, summary, Context(all_outputs=True))
    return cast(Outputs, jax.tree.map(for_the_host, outputs))


def check_output_names(
    method: Method, variables: Variables, summary: Summary | None, names: Sequence[str]
) -> None:
    """Without compiling. Two batch sizes tell an axis of examples from one that is as long by chance."""
    for count in (2, 3):
        examples = method.blank_examples(count)
        with method.numerics():
            shapes = jax.eval_shape(
                functools.partial(all_outputs, method), variables, examples, method.cast(summary)
            )
        known = {**shapes, **{name: None for name in BAG_FIELDS if name in examples}}
        for name in names:
            if name not in known:
                raise UserError(f"The model gives no output {name!r}. {suggest(name, known)}")
            if any(like.shape[0] != count for like in jax.tree.leaves(known[name])):
                raise UserError(f"The output {name!r} does not have one row for each image.")

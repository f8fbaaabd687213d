"""Refuses to train as if guided by gaze, when training has none."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vcc_jax.batches.batch import Batch
from vcc_jax.batches.examples import blank_summary
from vcc_jax.errors import UserError
from vcc_jax.layers.context import Context
from vcc_jax.losses.registry import BoundTerm, bind_term
from vcc_jax.losses.term import Need, traits_of
from vcc_jax.runtime.method import Method


def _without_fixations(batch: Batch) -> Batch:
    return replace(batch, fixations=jax.tree.map(jnp.zeros_like, batch.fixations))


def _with_empty_maps(batch: Batch) -> Batch:
    assert batch.summary is not None
    empty = jnp.zeros_like(batch.summary.mean_map)
    summary = replace(batch.summary, mean_map=empty, mean_density=empty)
    return replace(_without_fixations(batch), gaze=jax.tree.map(jnp.zeros_like, batch.gaze), summary=summary)


def observed_need(term: BoundTerm, method: Method) -> Need:
    """What a term needs, told by how it responds when made-up gaze is taken from a made-up batch."""
    classes, variables = method.model.classes, method.variable_shapes()
    examples = method.blank_examples(classes) | {"label": np.arange(classes, dtype=np.int32)}
    examples["columns"] = {name: np.ones(classes, np.float32) for name in examples["columns"]}
    seeds = itertools.count()

    def made_up(output: Any) -> Any:
        if isinstance(output, jax.Array) and jnp.issubdtype(output.dtype, jnp.floating):
            return jax.random.uniform(jax.random.key(next(seeds)), output.shape, output.dtype, 0.1, 0.9)
        return jnp.zeros_like(output) if isinstance(output, jax.Array) else output

    @jax.jit
    def responses(examples: dict[str, Any], summary: Any) -> list[Any]:
        batch = method.batch(examples, summary)
        weights = jax.tree.map(jnp.zeros_like, variables)  # Only shapes are used, so the model never runs.
        key = jax.random.key(0)
        context = Context(train=True, keys=jax.random.split(key, classes), step_key=key)
        outputs = jax.tree.map(
            made_up, method.model.apply(weights, batch, context, mutable=["batch_stats"])[0]
        )
        empty = _with_empty_maps(batch)
        cases = batch, _without_fixations(batch), empty, replace(empty, has_gaze=~batch.has_gaze)
        return [tuple(term(outputs, case)) for case in cases]

    with method.numerics():
        summary = method.cast(blank_summary(method.canvas, classes))
        totals, counts = np.array(jax.device_get(responses(examples, summary)), float).T
    full, maps_only, empty_maps, no_gaze = range(4)

    def differ(first: int, second: int) -> bool:
        return not np.isclose(totals[first], totals[second], rtol=1e-6, atol=0, equal_nan=True)

    if differ(full, maps_only) and (counts[maps_only] == 0 or not differ(maps_only, empty_maps)):
        return "fixations"
    if differ(full, empty_maps) or counts[no_gaze] == 0 < counts[full]:
        return "gaze"
    return "nothing"


def _need(name: str, entry: Mapping[str, Any], config: ConfigDict, method: Method) -> Need:
    term = bind_term(name, entry)
    if traits := traits_of(term.function):
        return traits.needs
    fields: Mapping[str, Any] = next(
        (stage.model for stage in config.stages.values() if name in stage.terms), {}
    )
    return observed_need(term, method.with_model(**fields))


def require_gaze_for_terms(
    config: ConfigDict, method: Method, *, has_gaze: bool, has_fixations: bool
) -> None:
    """`has_gaze` and `has_fixations` say whether any training case has them."""
    if has_fixations or config.train.gaze_share == 0:  # That control takes gaze away on purpose.
        return
    lacking = ("fixations",) if has_gaze else ("fixations", "gaze")
    terms = [
        f"loss.{name}"
        for name, entry in config.loss.items()
        if entry.weight and _need(name, entry.to_dict(), config, method) in lacking
    ]
    fields = [] if has_gaze else [f"model.{field}" for field in method.model.gaze_guided_fields()]
    if not terms and not fields:
        return
    subject = ", ".join(terms + fields) + (" needs" if len(terms + fields) == 1 else " need")
    switches = " ".join([f"{term}.weight=0" for term in terms] + [f"{field}=0" for field in fields])
    if has_gaze:
        raise UserError(
            f"{subject} fixations, and training has only heat maps. Give fixations, or train with {switches}"
        )
    cause = " that train.gaze_share keeps" if config.train.gaze_share < 1 else ""
    raise UserError(
        f"{subject} gaze, but no training case has gaze{cause}. Add gaze to the data, or train without it: {switches}"
    )

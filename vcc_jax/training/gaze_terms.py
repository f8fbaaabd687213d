"""Refuses to train as if guided by gaze, when training has none."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.batches.batch import Batch, Summary
from vcc_jax.batches.examples import DeviceExamples, blank_summary
from vcc_jax.configuration.schema import Config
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

    def made_up(output: object) -> object:
        if isinstance(output, jax.Array) and jnp.issubdtype(output.dtype, jnp.floating):
            return jax.random.uniform(jax.random.key(next(seeds)), output.shape, output.dtype, 0.1, 0.9)
        return jnp.zeros_like(output) if isinstance(output, jax.Array) else output

    @jax.jit
    def responses(examples: DeviceExamples, summary: Summary) -> list[tuple[jax.Array, ...]]:
        batch = method.batch(examples, summary)
        weights = jax.tree.map(jnp.zeros_like, variables)  # Only shapes are used, so the model never runs.
        key = jax.random.key(0)
        context = Context(train=True, keys=jax.random.split(key, classes), step_key=key)
        outputs, _ = method.run_in_training(weights, batch, context)
        outputs = jax.tree.map(made_up, outputs)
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
    counts_only_with_gaze = counts[full] > 0 and counts[no_gaze] == 0
    if differ(full, empty_maps) or counts_only_with_gaze:
        return "gaze"
    return "nothing"


def _need(name: str, config: Config, method: Method) -> Need:
    term = bind_term(name, config.loss[name])
    if traits := traits_of(term.function):
        return traits.needs
    for stage in config.stages.values():
        if name in stage.terms:
            return observed_need(term, method.with_model(**stage.model))
    return observed_need(term, method)


def require_gaze_for_terms(config: Config, method: Method, *, has_gaze: bool, has_fixations: bool) -> None:
    """`has_gaze` and `has_fixations` say whether any training case has them."""
    if has_fixations or config.train.gaze_share == 0:  # That control takes gaze away on purpose.
        return
    lacking = ("fixations",) if has_gaze else ("fixations", "gaze")
    terms = [
        f"loss.{name}"
        for name, entry in config.loss.items()
        if entry.weight and _need(name, config, method) in lacking
    ]
    fields = [] if has_gaze else [f"model.{field}" for field in method.model.gaze_guided_fields()]
    if not terms and not fields:
        return
    verb = "needs" if len(terms + fields) == 1 else "need"
    subject = f"{', '.join(terms + fields)} {verb}"
    switches = " ".join([f"{term}.weight=0" for term in terms] + [f"{field}=0" for field in fields])
    if has_gaze:
        raise UserError(
            f"{subject} fixations, and training has only heat maps. Give fixations, or train with {switches}"
        )
    cause = " that train.gaze_share keeps" if config.train.gaze_share < 1 else ""
    raise UserError(
        f"{subject} gaze, but no training case has gaze{cause}. Add gaze to the data, or train without it: {switches}"
    )

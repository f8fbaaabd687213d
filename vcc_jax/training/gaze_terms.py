"""Refuses to train as if guided by gaze, when training has none."""

import dataclasses
import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import PRNGKeyArray

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.losses.registry import resolve
from vcc_jax.losses.term import Need, traits_of
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.terms import Pass
from vcc_jax.training.checks import plan_without_data
from vcc_jax.training.program import Extras
from vcc_jax.training.step import Step

_ROWS = 8


def _without_fixations(batch: Batch) -> Batch:
    return replace(batch, fixations=jax.tree.map(jnp.zeros_like, batch.fixations))


def _with_empty_maps(batch: Batch) -> Batch:
    assert batch.summary is not None
    empty = jnp.zeros_like(batch.summary.mean_map)
    summary = replace(batch.summary, mean_map=empty, mean_density=empty)
    return replace(_without_fixations(batch), gaze=jax.tree.map(jnp.zeros_like, batch.gaze), summary=summary)


def _made_up(outputs: Outputs, batch: Batch) -> Outputs:
    """Random outputs of the same shapes, which respond to every pixel of the image."""
    seeds = itertools.count()

    def random_like(array: jax.Array) -> jax.Array:
        return jax.random.uniform(jax.random.key(next(seeds)), array.shape, array.dtype, 0.2, 0.8)

    image = widen(batch.image)
    response = jnp.sin(jnp.sum(image * random_like(image)))

    def made_up(output: object) -> object:
        if isinstance(output, jax.Array) and jnp.issubdtype(output.dtype, jnp.floating):
            return random_like(output) + (response * random_like(output) / 8).astype(output.dtype)
        return jnp.zeros_like(output) if isinstance(output, jax.Array) else output

    return jax.tree.map(made_up, outputs)


@dataclasses.dataclass(frozen=True)
class _MadeUpPass(Pass):
    """Only the shapes of the model's outputs are used, so the compiler drops the model."""

    def model(self, batch: Batch, *, train: bool | None = None, keys: PRNGKeyArray | None = None) -> Outputs:
        return _made_up(super().model(batch, train=train, keys=keys), batch)


def observed_need(step: Step, name: str, has_masks: bool) -> Need:
    """What a term needs, told by how it responds when made-up gaze is taken from a made-up batch."""
    program, extras = step.program, step.extras(step.stage.start)
    method, size = program.method, program.microbatch_size
    variables = method.with_model(**step.model_numbers).variable_shapes()
    examples = method.blank_examples(size) | {"position": np.arange(size, dtype=np.uint32)}
    if not method.task.is_multi_label:
        examples["label"] = np.arange(size, dtype=np.int32) % method.model.classes
    examples["columns"] = {column: np.ones(size, np.float32) for column in examples["columns"]}
    if has_masks:
        examples["mask"] = np.random.default_rng(0).random(examples["mask"].shape) < 0.5
        examples["has_mask"] = np.ones(size, bool)

    @jax.jit
    def responses(examples: DeviceExamples, extras: Extras) -> list[tuple[jax.Array, ...]]:
        term = next(term for term in program.terms.with_traced(extras.options).all if term.name == name)
        weights = jax.tree.map(jnp.zeros_like, variables)
        params = flatten_dict(weights["params"], sep="/")
        real, _ = program.run_model(params, weights["batch_stats"], examples, extras)
        batch = real.batch
        made_up = replace(_MadeUpPass(**vars(real)), outputs=_made_up(real.outputs, batch))
        empty = _with_empty_maps(batch)
        cases = batch, _without_fixations(batch), empty, replace(empty, has_gaze=~batch.has_gaze)
        return [tuple(replace(made_up, batch=case).compute(term)) for case in cases]

    totals, counts = np.array(jax.device_get(responses(examples, extras)), float).T
    full, maps_only, empty_maps, no_gaze = range(4)

    def differ(first: int, second: int) -> bool:
        return not np.isclose(totals[first], totals[second], rtol=1e-6, atol=0, equal_nan=True)

    if differ(full, maps_only) and (counts[maps_only] == 0 or not differ(maps_only, empty_maps)):
        return "fixations"
    counts_only_with_gaze = counts[full] > 0 and counts[no_gaze] == 0
    if differ(full, empty_maps) or counts_only_with_gaze:
        return "gaze"
    return "nothing"


def _need(name: str, config: Config, method: Method, has_masks: bool) -> Need:
    if traits := traits_of(resolve(config.loss[name].function)):
        return traits.needs
    # One small batch of the term's stage will do, however large training's are.
    size = min(config.train.microbatch_size or config.train.batch_size, max(_ROWS, method.model.classes))
    small = replace(config, train=replace(config.train, batch_size=size, microbatch_size=None))
    plan = plan_without_data(small)
    stage = next(stage for stage in plan.stages() if name in stage.terms)
    with method.numerics():
        return observed_need(Step.for_tracing(method, plan, stage), name, has_masks)


def require_gaze_for_terms(
    config: Config, method: Method, *, has_gaze: bool, has_fixations: bool, has_masks: bool = False
) -> None:
    """The last three say whether any training case has them."""
    if has_fixations or config.train.gaze_share == 0:  # That control takes gaze away on purpose.
        return
    lacking = ("fixations",) if has_gaze else ("fixations", "gaze")
    terms = [
        f"loss.{name}"
        for name, entry in config.loss.items()
        if entry.weight and _need(name, config, method, has_masks) in lacking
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

"""What a user's term or augmentation needs, told by how it responds to made-up gaze and masks."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PRNGKeyArray

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.batches.examples import DeviceExamples, Example
from vcc_jax.losses.term import Need, Term
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.terms import LossContext
from vcc_jax.training.step import StageStep
from vcc_jax.training.train_step import StepArgs

T = TypeVar("T")


class Supply(NamedTuple):
    """What at least one training case has."""

    gaze: bool
    fixations: bool
    masks: bool


class _Responses(NamedTuple, Generic[T]):
    """To a batch with all gaze and with masks if training has them, and to changed copies of it."""

    full: T
    maps_only: T
    empty_maps: T
    no_gaze: T
    with_masks: T


def _respond(respond: Callable[[Batch], Term], batch: Batch) -> _Responses[Term]:
    assert batch.summary is not None and batch.mask is not None
    maps_only = replace(batch, fixations=jax.tree.map(jnp.zeros_like, batch.fixations))
    nothing = jnp.zeros_like(batch.summary.mean_map)
    summary = replace(batch.summary, mean_map=nothing, mean_density=nothing)
    empty_maps = replace(maps_only, gaze=jax.tree.map(jnp.zeros_like, batch.gaze), summary=summary)
    no_gaze = replace(empty_maps, has_gaze=jnp.zeros_like(batch.has_gaze))
    with_masks = replace(batch, mask=jnp.asarray(_made_up_masks(batch.mask.shape)), has_mask=batch.valid)
    return _Responses(*map(respond, (batch, maps_only, empty_maps, no_gaze, with_masks)))


def _unmet_need(responses: _Responses[Term], supply: Supply) -> Need:
    full, maps_only, empty_maps, no_gaze, with_masks = jax.device_get(responses)

    def differ(first: Term, second: Term) -> bool:
        return not np.isclose(first.total, second.total, rtol=1e-6, atol=0, equal_nan=True)

    if differ(full, maps_only) and (maps_only.count == 0 or not differ(maps_only, empty_maps)):
        return "nothing" if supply.fixations else "fixations"
    if differ(full, empty_maps) or (full.count > 0 and no_gaze.count == 0):
        return "nothing" if supply.gaze else "gaze"
    reads_masks = differ(full, with_masks) or (with_masks.count > 0 and full.count == 0)
    return "masks" if reads_masks and not supply.masks else "nothing"


def _made_up_masks(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape) < 0.5


def _made_up_examples(step: StageStep, supply: Supply) -> Example:
    method, size = step.program.method, step.program.microbatch_size
    examples = method.blank_examples(size) | {"position": np.arange(size, dtype=np.uint32)}
    if not method.task.is_multi_label:
        examples["label"] = np.arange(size, dtype=np.int32) % method.model.classes
    examples["columns"] = {column: np.ones(size, np.float32) for column in examples["columns"]}
    if supply.masks:
        examples["mask"], examples["has_mask"] = _made_up_masks(examples["mask"].shape), np.ones(size, bool)
    return examples


def _made_up_outputs(outputs: Outputs, batch: Batch) -> Outputs:
    """Random outputs of the same shapes, which respond to every pixel of the image."""
    seeds = itertools.count()

    def random_like(array: Array) -> Array:
        return jax.random.uniform(jax.random.key(next(seeds)), array.shape, array.dtype, 0.2, 0.8)

    image = widen(batch.image)
    response = jnp.sin(jnp.sum(image * random_like(image)))

    def made_up(output: object) -> object:
        if isinstance(output, Array) and jnp.issubdtype(output.dtype, jnp.floating):
            return random_like(output) + (response * random_like(output) / 8).astype(output.dtype)
        return jnp.zeros_like(output) if isinstance(output, Array) else output

    return jax.tree.map(made_up, outputs)


@dataclasses.dataclass(frozen=True)
class _MadeUpPass(LossContext):
    """Only the shapes of the model's outputs are used, so the compiler drops the model."""

    def model(
        self,
        batch: Batch,
        *,
        train: bool | None = None,
        keys: PRNGKeyArray | None = None,
        probe: Array | None = None,
    ) -> Outputs:
        return _made_up_outputs(super().model(batch, train=train, keys=keys, probe=probe), batch)


def need_of_term(step: StageStep, name: str, supply: Supply) -> Need:
    """What it needs that training lacks."""
    program = step.program
    variables = program.method.with_model(**step.model_numbers).variable_shapes()

    @jax.jit
    def responses(examples: DeviceExamples, extras: StepArgs) -> _Responses[Term]:
        term = next(term for term in program.terms.with_traced(extras.options).all if term.name == name)
        weights = jax.tree.map(jnp.zeros_like, variables)
        params = flatten_dict(weights["params"], sep="/")
        real, _ = program.run_model(params, weights["batch_stats"], examples, extras)
        made_up = replace(_MadeUpPass(**vars(real)), outputs=_made_up_outputs(real.outputs, real.batch))
        return _respond(lambda batch: replace(made_up, batch=batch).compute(term), real.batch)

    return _unmet_need(responses(_made_up_examples(step, supply), step.extras(step.stage.start)), supply)


def need_of_augmentation(step: StageStep, name: str, supply: Supply) -> Need:
    """What it needs that training lacks. One that only moves gaze or masks with the image needs neither."""
    program = step.program
    in_order = sorted(program.augmentations, key=lambda each: each.normalised)
    place = [each.name for each in in_order].index(name)
    own, earlier = in_order[place], replace(program, augmentations=tuple(in_order[:place]))

    @jax.jit
    def responses(examples: DeviceExamples, extras: StepArgs) -> _Responses[Term]:
        keys = jax.random.split(jax.random.key(0), program.microbatch_size)
        batch = earlier.batch(examples, extras, keys)
        # Noise from 0 to 1 suits both kinds of augmentation, and differs between the examples.
        batch = batch.replace(image=jax.random.uniform(keys[0], batch.image.shape, batch.image.dtype))

        def change(batch: Batch) -> Term:
            changed = own.with_traced(extras.options[own.key])(batch, keys)
            return Term(jnp.abs(widen(changed.image) - widen(batch.image)).sum(), jnp.ones(()))

        return _respond(change, batch)

    return _unmet_need(responses(_made_up_examples(step, supply), step.extras(step.stage.start)), supply)

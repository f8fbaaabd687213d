"""Refuses to train as if guided by gaze or masks when training has none."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PRNGKeyArray

from vcc_jax.batches.augment import AUGMENTATIONS, background_swap, resolve_augmentation
from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.batches.examples import DeviceExamples, Example
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.losses.registry import resolve
from vcc_jax.losses.term import Need, Term, traits_of
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.terms import LossContext
from vcc_jax.training.data import Available
from vcc_jax.training.schedule import schedule_without_data
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train_step import StepArgs

T = TypeVar("T")


class _Responses(NamedTuple, Generic[T]):
    """A user's function's values on a made-up batch with all gaze, and on copies with less gaze or with masks."""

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


def _unmet_need(responses: _Responses[Term], supply: Available) -> Need:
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


def _made_up_examples(step: StageStep, supply: Available) -> Example:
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
    """A pass that uses only the shapes of the model's outputs, so that the compiler drops the model."""

    def model(
        self,
        batch: Batch,
        *,
        train: bool | None = None,
        keys: PRNGKeyArray | None = None,
        probe: Array | None = None,
    ) -> Outputs:
        return _made_up_outputs(super().model(batch, train=train, keys=keys, probe=probe), batch)


def _probe_term(step: StageStep, name: str, supply: Available) -> Need:
    """What a user's term needs that training lacks."""
    program = step.program
    variables = program.method.with_model(**step.model_numbers).variable_shapes()

    @jax.jit
    def responses(examples: DeviceExamples, args: StepArgs) -> _Responses[Term]:
        term = next(term for term in program.terms.with_traced(args.options).all if term.name == name)
        weights = jax.tree.map(jnp.zeros_like, variables)
        params = flatten_dict(weights["params"], sep="/")
        real, _ = program.run_model(params, weights["batch_stats"], examples, args)
        made_up = replace(_MadeUpPass(**vars(real)), outputs=_made_up_outputs(real.outputs, real.batch))
        return _respond(
            lambda batch: term(made_up.outputs, batch, replace(made_up, batch=batch).supplies(term)),
            real.batch,
        )

    return _unmet_need(responses(_made_up_examples(step, supply), step.args(step.stage.start)), supply)


def _probe_augmentation(step: StageStep, name: str, supply: Available) -> Need:
    """What a user's augmentation needs that training lacks. Merely moving gaze or masks needs neither."""
    program = step.program
    in_order = sorted(program.augmentations, key=lambda each: each.normalised)
    place = [each.name for each in in_order].index(name)
    own, earlier = in_order[place], replace(program, augmentations=tuple(in_order[:place]))

    @jax.jit
    def responses(examples: DeviceExamples, args: StepArgs) -> _Responses[Term]:
        keys = jax.random.split(jax.random.key(0), program.microbatch_size)
        batch = earlier.batch(examples, args, keys)
        # Noise from 0 to 1 suits both kinds of augmentation, and differs between the examples.
        batch = batch.replace(image=jax.random.uniform(keys[0], batch.image.shape, batch.image.dtype))

        def change(batch: Batch) -> Term:
            changed = own.with_traced(args.options[own.key])(batch, keys)
            return Term(jnp.abs(widen(changed.image) - widen(batch.image)).sum(), jnp.ones(()))

        return _respond(change, batch)

    return _unmet_need(responses(_made_up_examples(step, supply), step.args(step.stage.start)), supply)


_ROWS = 8


def _small_step(config: Config, method: Method, term: str | None = None) -> StageStep:
    """The step of the first stage that has the term. One small batch will do, however large training's are."""
    size = min(config.train.microbatch_size or config.train.batch_size, max(_ROWS, method.model.classes))
    train = replace(config.train, batch_size=size, microbatch_size=None, norm_group=None)
    schedule = schedule_without_data(replace(config, train=train))
    stage = next(stage for stage in schedule.stages() if term in (None, *stage.terms))
    return StageStep.for_tracing(method, schedule, stage)


def _if_unmet(declared: Need, options: Mapping[str, object], supply: Available) -> Need:
    """A shipped hook that takes gaze takes masks instead if its option `target` says so."""
    need = "masks" if options.get("target") == "mask" else declared
    return need if need != "nothing" and not getattr(supply, need) else "nothing"


def _need_of_term(name: str, config: Config, method: Method, supply: Available) -> Need:
    entry = config.loss[name]
    if traits := traits_of(resolve(entry.function)):
        return _if_unmet(traits.needs, entry.options, supply)
    return _probe_term(_small_step(config, method, name), name, supply)


def _need_of_augmentation(name: str, config: Config, method: Method, supply: Available) -> Need:
    entry = config.augment.further[name]
    function = resolve_augmentation(entry.function)
    if function is background_swap and entry.options.get("chance") != 0:
        return _if_unmet("gaze", entry.options, supply)
    if function in AUGMENTATIONS.values():
        return "nothing"
    return _probe_augmentation(_small_step(config, method), name, supply)


def _unmet_needs(config: Config, method: Method, supply: Available) -> dict[str, Need]:
    """What is missing, by the key of each term, augmentation and model field."""
    with method.numerics():
        terms = [name for name, entry in config.loss.items() if entry.weight]
        needs = {f"loss.{name}": _need_of_term(name, config, method, supply) for name in terms}
        for name in config.augment.further:
            needs[f"augment.{name}"] = _need_of_augmentation(name, config, method, supply)
    if not supply.gaze:
        needs |= {f"model.{field}": "gaze" for field in method.model.gaze_guided_fields()}
    return needs


def _subject_and_switches(keys: list[str]) -> tuple[str, str]:
    endings = {"loss": ".weight=0", "augment": "=None", "model": "=0"}
    subject = f"{', '.join(keys)} {'needs' if len(keys) == 1 else 'need'}"
    return subject, " ".join(key + endings[key.partition(".")[0]] for key in keys)


def require_inputs(config: Config, method: Method, available: Available) -> None:
    """Refuses the terms, augmentations and model fields that need what no training case has."""
    is_hidden = config.train.gaze_share == 0  # That control takes gaze away on purpose.
    supply = available._replace(gaze=True, fixations=True) if is_hidden else available
    if all(supply):
        return
    needs = _unmet_needs(config, method, supply)
    if keys := [key for key, need in needs.items() if need == "masks"]:
        subject, switches = _subject_and_switches(keys)
        raise UserError(
            f"{subject} masks, but no training case has one. Add masks to the data, or train with {switches}"
        )
    if not (keys := [key for key, need in needs.items() if need != "nothing"]):
        return
    subject, switches = _subject_and_switches(keys)
    if available.gaze:
        raise UserError(
            f"{subject} fixations, and training has only heat maps. Give fixations, or train with {switches}"
        )
    cause = " that train.gaze_share keeps" if config.train.gaze_share < 1 else ""
    masks = " train.gaze=mask puts the masks in its place." if available.masks else ""
    raise UserError(
        f"{subject} gaze, but no training case has gaze{cause}.{masks} "
        f"Add gaze to the data, or train without it: {switches}"
    )

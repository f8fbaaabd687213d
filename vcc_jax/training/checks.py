"""Refuses a mistake in a config before the data is read or, if that takes tracing, before any stage trains."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from vcc_jax.batches.examples import blank_summary
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError, suggest
from vcc_jax.losses.registry import bind_term
from vcc_jax.models.registry import check_fields, fields_of
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.training.optimizers import find_optimizer
from vcc_jax.training.plan import Plan, Stage, rate_schedule, term_weight
from vcc_jax.training.step import Step


def check_config(config: Config) -> Method:
    """Refuses unknown names and options. Returns the method without its classes, which only the data knows."""
    train = config.train
    if train.microbatch_size and train.batch_size % train.microbatch_size:
        raise UserError("train.microbatch_size must divide train.batch_size.")
    for name, term in config.loss.items():
        bind_term(name, term)
        term_weight(name, term, progress=0.0)
    rate_schedule(train.schedule)
    find_optimizer(train.optimizer)
    outline = Method.from_config(config, classes=None)
    _check_stage_fields(config, type(outline.model))
    if train.gaze_share < 1 and outline.needs_gaze():
        raise UserError("This method needs every case's gaze, so train.gaze_share must be 1.")
    return outline


def _check_stage_fields(config: Config, network: type) -> None:
    known = fields_of(network)
    for name, stage in config.stages.items():
        if unknown := sorted(stage.model.keys() - known):
            field = unknown[0]
            is_of_training = hasattr(config.train, field)
            advice = f"train.{field} holds for all stages." if is_of_training else suggest(field, known)
            raise UserError(
                f"Stage {name} sets {field}, but a stage sets only fields of the model, and "
                f"{network.__name__} has none of that name. {advice}"
            )
        check_fields(network, stage.model, prefix=f"stages.{name}.model.")


def _shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {path: like.shape for path, like in flatten_dict(variables, sep="/").items()}


def _trace(method: Method, plan: Plan, stage: Stage, variables: Variables) -> None:
    """Goes through the stage's forward pass and terms with shapes only."""
    if stage.model:
        have, need = _shapes(variables), _shapes(method.with_model(**stage.model).variable_shapes())
        if misfits := [path for path, shape in need.items() if have.get(path) != shape]:
            raise UserError(
                f"Its model fields change the weights, such as {misfits[0]}, which all stages share."
            )
    summary = blank_summary(method.canvas, method.model.classes)
    step = Step(method, plan, stage, Devices(tuple(jax.local_devices()[:1])), summary)
    step.fresh_state(variables)  # It looks for the frozen parts.
    size = min(2, step.program.microbatch_size)
    examples = method.blank_examples(size) | {"position": np.arange(size, dtype=np.uint32)}
    params = flatten_dict(variables["params"], sep="/")
    jax.eval_shape(step.program.forward, params, variables["batch_stats"], examples, step.extras(stage.start))


def check_stages(plan: Plan, method: Method) -> None:
    """Traces each stage of a config that has stages."""
    stages = plan.stages()  # It refuses a stage without steps.
    if not plan.config.stages:
        return
    variables = method.variable_shapes()
    for stage in stages:
        try:
            if not stage.terms:
                raise UserError("It has no loss term.")
            with method.numerics():
                _trace(method, plan, stage, variables)
        except UserError as error:
            raise UserError(f"Stage {stage.name}: {error}") from error

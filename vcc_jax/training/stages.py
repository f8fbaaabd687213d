"""Refuses a mistake in any stage before the first stage trains."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from vcc_jax.batches.examples import blank_summary
from vcc_jax.errors import UserError
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.training.plan import Plan, Stage
from vcc_jax.training.step import Step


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

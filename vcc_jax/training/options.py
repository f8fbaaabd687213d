"""Refuses mistakes in the keys that steer a run from outside its step: scores, sampler and loggers."""

import logging

import jax
import numpy as np

from vcc_jax.batches.examples import blank_summary
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.training.data import TrainData
from vcc_jax.training.loggers.registry import check_loggers
from vcc_jax.training.monitor import ATTENTION_CC, refuse_taken_names, require_score
from vcc_jax.training.optimizers import find_optimizer, fixed_arguments, wanted_numbers
from vcc_jax.training.samplers import find_sampler
from vcc_jax.training.schedule import rate_schedule
from vcc_jax.training.validation import score_predictions
from vcc_jax.user_code.bundle import blaming

log = logging.getLogger(__name__)


def check_options(config: Config) -> None:
    """What needs no data."""
    train = config.train
    refuse_taken_names(config)
    if train.select is not None:
        require_score(train.select, config, "train.select")
    find_sampler(train.sampler)
    with blaming("train.schedule", train.schedule):
        float(rate_schedule(train.schedule)(0.0, 1.0))
    check_loggers(train.loggers)
    if "learning_rate" not in wanted_numbers(train.optimizer):
        log.info("train.optimizer brings its own rate, so train.learning_rate is not used.")
    for name in sorted(fixed_arguments(find_optimizer(train.optimizer)) & {"momentum", "weight_decay"}):
        log.info(f"train.optimizer brings its own {name}, so train.{name} is not used.")


def check_options_on_data(prepared: TrainData) -> None:
    """Tries the sampler and the metrics, so that a mistake in them does not wait for the first validation."""
    with blaming("train.sampler", prepared.config.train.sampler):
        prepared.order.epoch(0)
    shape = len(prepared.dataset.indices("validation")), len(prepared.dataset.classes)
    made_up = np.random.default_rng(0).dirichlet(np.ones(shape[1]), shape[0])
    scores = score_predictions(prepared, np.log(made_up))
    if scores["loss"] is None:
        raise UserError("No validation case has a known label.")
    name = prepared.criterion.name
    if name in scores and scores[name] is None:
        log.info(f"The validation split gives no {name}, as with one class: the latest weights are the best.")


def require_attention(prepared: TrainData, name: str, key: str) -> None:
    """Refuses to choose by attention CC where there will be none. `key` is where the user asked for `name`."""
    if name != ATTENTION_CC:
        return
    dataset, method = prepared.dataset, prepared.method.with_model(**prepared.plan.stages()[-1].model)
    if not any(dataset.cases[index].has_gaze for index in dataset.indices("validation")):
        raise UserError(f"{key} cannot be {name}: no validation case has gaze.")
    summary = method.cast(blank_summary(method.canvas, method.model.classes))
    names: list[str] = []

    def note_names(*arguments: object) -> None:
        names.extend(method.predict(*arguments))  # type: ignore[arg-type]

    with method.numerics():
        jax.eval_shape(note_names, method.variable_shapes(), method.blank_examples(2), summary)
    if "attention" not in names:
        raise UserError(f"{key} cannot be {name}: the model gives no attention map.")

"""`PackKey`: what runs could share in a pack, as far as their configs tell."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax

from vcc_jax.configuration.schema import Config, Role
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.choice import task_type
from vcc_jax.training.data import batches_key, settings_without
from vcc_jax.training.schedule import schedule_without_data
from vcc_jax.training.stage_step import StageStep


class PackKey(NamedTuple):
    """Three keys, from the most shared work to the least. Runs that agree in one also agree in those after it."""

    updates: (
        Hashable  # The runs differ only in the model's numbers and the terms, so parts may stay the same.
    )
    batches: Hashable  # They see the same batches.
    step: Hashable  # They share a compiled step.

    @classmethod
    def of(cls, config: Config, saved_step: int) -> "PackKey":
        task, schedule = task_type(config.data), schedule_without_data(config)
        method = Method.from_config(config, max(2, len(config.data.label_columns)), task=task)
        with method.numerics():
            steps = [StageStep.for_tracing(method, schedule, stage) for stage in schedule.stages()]
        programs = [(step.program, step.slots.shape, jax.tree.structure(step.args(0))) for step in steps]
        # A logger of the user's is one object, which could not tell the runs' lines apart.
        own_logger = not all(isinstance(logger, str) for logger in config.train.loggers)
        step = (
            *programs,
            repr(dataclasses.replace(config.data, fold=None)),
            object() if own_logger else None,
        )
        batches = step, batches_key(config), saved_step
        return cls((batches, settings_without(config, Role.MODEL)), batches, step)

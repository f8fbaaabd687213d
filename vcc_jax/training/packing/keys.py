"""What runs have in common, as far as their configs tell."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict

from vcc_jax.configuration.keys import flatten
from vcc_jax.configuration.schema import Config
from vcc_jax.layers.context import is_below
from vcc_jax.runs.fingerprints import fingerprint
from vcc_jax.runs.identity import INCIDENTAL_KEYS, LENGTH_KEYS
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.choice import task_type
from vcc_jax.training.packing.packs import Member
from vcc_jax.training.packing.shared_subgraph import differing
from vcc_jax.training.preflight import schedule_without_data
from vcc_jax.training.stage_step import StageStep

# Keys that are known to leave the batches alone. Any other key is taken to change them.
_OF_THE_MODEL = ("model.", "loss.", "metrics.", "train.select", "train.patience", "train.validate_every")
_OF_THE_UPDATE = (
    *("train.learning_rate", "train.rate_factors", "train.momentum", "train.weight_decay", "train.clip_norm"),
    *("train.schedule", "train.warmup_share", "train.decay_", "train.ema", "augment.", *LENGTH_KEYS),
)


def _settings_without(config: Config, prefixes: tuple[str, ...]) -> Hashable:
    return tuple(
        (key, _hashable(value))
        for key, value in sorted(flatten(config.written).items())
        if not key.startswith(prefixes) and key not in INCIDENTAL_KEYS
    )


def _hashable(value: object) -> Hashable:
    return value if isinstance(value, str | int | float | None) else fingerprint(value)


def batches_key(config: Config) -> Hashable:
    """Runs with the same key see the same cases of one data folder, in the same order."""
    return _settings_without(config, (*_OF_THE_MODEL, *_OF_THE_UPDATE))


def sees_same_batches(first: Member, second: Member) -> bool:
    """Of two runs on the same data folder that share a compiled step."""
    keys = (batches_key(member.step.plan.config) for member in (first, second))
    if first.steps.start != second.steps.start or len(set(keys)) > 1:
        return False
    # Batches may hold the cached features of frozen parts, which must then be the same too.
    freeze = first.step.stage.freeze
    if not freeze or first.step.program.augmentations:
        return True
    return not any(differing([_frozen(own, freeze) for own in (first, second)]))


def _frozen(member: Member, freeze: tuple[str, ...]) -> object:
    variables = flatten_dict(member.state.variables)
    return [
        array for path, array in sorted(variables.items()) if is_below(path[1:], freeze)
    ], member.step.model_numbers


class PackKey(NamedTuple):
    """Runs that agree in a field also agree in those after it."""

    updates: Hashable  # They differ only in the model's numbers and the terms, so parts may stay the same.
    batches: Hashable
    step: Hashable  # They share a compiled step.

    @classmethod
    def of(cls, config: Config, saved_step: int) -> "PackKey":
        task, plan = task_type(config.data), schedule_without_data(config)
        method = Method.from_config(config, max(2, len(config.data.label_columns)), task=task)
        with method.numerics():
            steps = [StageStep.for_tracing(method, plan, stage) for stage in plan.stages()]
        programs = [(step.program, step.slots.shape, jax.tree.structure(step.extras(0))) for step in steps]
        # A logger of the user's is one object, which could not tell the runs' lines apart.
        own_logger = not all(isinstance(logger, str) for logger in config.train.loggers)
        step = (
            *programs,
            repr(dataclasses.replace(config.data, fold=None)),
            object() if own_logger else None,
        )
        batches = step, batches_key(config), saved_step
        return cls((batches, _settings_without(config, _OF_THE_MODEL)), batches, step)

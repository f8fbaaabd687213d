"""One run's training step as the host sees it: its program, and the numbers that each call is given."""

import functools
import logging
from typing import Self

import jax
import numpy as np

from vcc_jax.batches.augment import bind_augmentations
from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import blank_summary
from vcc_jax.configuration.keys import holds_code
from vcc_jax.runs.fingerprints import compilation_key
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.executables import Signature
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.runtime.terms import Terms
from vcc_jax.training.optimizers import find_optimizer, initial_state
from vcc_jax.training.schedule import Schedule, Stage
from vcc_jax.training.train_step import State, StepArgs, TrainStep, split_params

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=64)
def _first_equal(program: TrainStep) -> TrainStep:
    """Equal programs become one object, which keeps what tracing it has shown."""
    return program


class StageStep:
    """Of one stage of a plan. A `Pack` runs it. Make it within `method.numerics()`."""

    def __init__(
        self, method: Method, plan: Schedule, stage: Stage, devices: Devices, summary: DatasetStats
    ) -> None:
        config, train = plan.config, plan.config.train
        self.plan, self.stage, self.devices = plan, stage, devices
        method, self.model_numbers = method.with_model(**stage.model).split_traced()
        terms, options = Terms.of(config, stage.terms).split_traced()
        augmentations = []
        for augmentation in bind_augmentations(config.augment):
            fixed, options[augmentation.key] = augmentation.split_traced()
            augmentations.append(fixed)
        model_code = list(filter(holds_code, [config.model.network, *config.model.fields.values()]))
        functions = [
            *(hook.function for hook in (*terms.all, *augmentations)),
            find_optimizer(train.optimizer),
        ]
        program = TrainStep(
            method=method,
            terms=terms,
            augmentations=tuple(augmentations),
            optimizer=train.optimizer,
            code=compilation_key([terms, augmentations, train.optimizer, model_code], functions),
            freeze=stage.freeze,
            freeze_norm=train.freeze_norm,
            remat=config.remat,
            devices=devices,
            microbatch_size=train.microbatch_size or train.batch_size,
            norm_group=train.norm_group,
        )
        self.program = _first_equal(program)
        self.slots = devices.slots(train.batch_size, train.batch_size // program.microbatch_size)
        self._summary = devices.replicate(method.cast(summary))
        self._options = devices.replicate(method.cast(options))

    @classmethod
    def for_tracing(cls, method: Method, plan: Schedule, stage: Stage) -> Self:
        """On one device, with a made-up summary."""
        summary = blank_summary(method.canvas, method.model.classes)
        return cls(method, plan, stage, Devices(tuple(jax.local_devices()[:1])), summary)

    def fresh_state(self, variables: Variables) -> State:
        """The variables with a new optimiser state, on the host."""
        trained, _ = split_params(variables["params"], self.stage.freeze)
        numbers = self.plan.numbers(self.stage, self.stage.start).optimizer
        optimizer = initial_state(self.program.optimizer, numbers, trained)
        average = None if self.plan.config.train.ema is None else variables
        return State(variables["params"], variables["batch_stats"], optimizer, average)

    def extras(self, step: int) -> StepArgs:
        cast = self.program.method.cast
        return StepArgs(
            numbers=cast(self.plan.numbers(self.stage, step)),
            model=cast(self.model_numbers),
            options=self._options,
            seed=np.uint32(self.plan.config.seed),
            step=np.uint32(step),
            summary=self._summary,
        )

    def can_pack_with(self, other: "StageStep") -> bool:
        """Whether one compiled step serves both."""
        is_alike = self.program == other.program and self.slots.shape == other.slots.shape
        return is_alike and self._extras_signature == other._extras_signature

    @functools.cached_property
    def _extras_signature(self) -> Signature:
        return Signature.of(self.extras(self.stage.start))

    def warn_of_idle_terms(self) -> None:
        """Call it after the first step, whose tracing shows which terms reach a parameter."""
        for name in self.stage.terms:
            if self.plan.config.loss[name].weight and name not in self.program.reached:
                log.warning(
                    f"Warning: loss.{name} has a weight, but its gradient reaches no parameter: it trains nothing."
                )

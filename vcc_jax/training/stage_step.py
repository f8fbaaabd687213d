"""The training step as the host sees it: its arguments, its compilation, and the state that it advances."""

import functools
import logging
from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Array

from vcc_jax.batches.augment import bind_augmentations
from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import DeviceExamples, blank_summary
from vcc_jax.configuration.keys import holds_code
from vcc_jax.ops.platform import on_cpu
from vcc_jax.runs.fingerprints import compilation_key
from vcc_jax.runtime.compilation import Executable, Signature, traced_once
from vcc_jax.runtime.devices import AXIS, KEEP_REMAT_BARRIERS, Devices
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.runtime.terms import Terms
from vcc_jax.training.fusion import FusedArrays
from vcc_jax.training.optimizers import find_optimizer, initial_state
from vcc_jax.training.schedule import Schedule, Stage
from vcc_jax.training.train_step import State, StepArgs, StepReport, TrainStep, split_params

log = logging.getLogger(__name__)


Leaves = list[Array]


class StageStep:
    """The step of one stage of a run, and each call's arguments. Make it within `method.numerics()`."""

    def __init__(
        self,
        method: Method,
        schedule: Schedule,
        stage: Stage,
        devices: Devices,
        stats: DatasetStats,
        done: int = 0,
    ) -> None:
        config, train = schedule.config, schedule.config.train
        self.schedule, self.stage, self.devices = schedule, stage, devices
        self.steps = range(max(done, stage.start), stage.stop)  # Those that are left after `done`.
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
        self.program = TrainStep(
            method=method,
            terms=terms,
            augmentations=tuple(augmentations),
            optimizer=train.optimizer,
            code_key=compilation_key([terms, augmentations, train.optimizer, model_code], functions),
            freeze=stage.freeze,
            freeze_norm=train.freeze_norm,
            remat=config.remat,
            devices=devices,
            microbatch_size=train.microbatch_size or train.batch_size,
            norm_group=train.norm_group,
        )
        self.slots = devices.slots(train.batch_size, train.batch_size // self.program.microbatch_size)
        self._stats = devices.replicate(method.cast(stats))
        self._options = devices.replicate(method.cast(options))

    @classmethod
    def for_tracing(cls, method: Method, schedule: Schedule, stage: Stage) -> Self:
        """A step for one device and made-up statistics of the data."""
        stats = blank_summary(method.canvas, method.model.classes)
        return cls(method, schedule, stage, Devices(tuple(jax.local_devices()[:1])), stats)

    def fresh_state(self, variables: Variables) -> State:
        """The variables with a new optimiser state, on the host."""
        trained, _ = split_params(variables["params"], self.stage.freeze)
        hyperparams = self.schedule.hyperparams(self.stage, self.stage.start).optimizer
        optimizer = initial_state(self.program.optimizer, hyperparams, trained)
        average = None if self.schedule.config.train.ema is None else variables
        return State(variables["params"], variables["batch_stats"], optimizer, average)

    def args(self, step: int) -> StepArgs:
        cast = self.program.method.cast
        return StepArgs(
            hyperparams=cast(self.schedule.hyperparams(self.stage, step)),
            model=cast(self.model_numbers),
            options=self._options,
            seed=np.uint32(self.schedule.config.seed),
            step=np.uint32(step),
            stats=self._stats,
        )

    def can_pack_with(self, other: "StageStep") -> bool:
        """Whether one compiled step serves both."""
        is_alike = self.program == other.program and self.slots.shape == other.slots.shape
        return is_alike and self._args_signature == other._args_signature

    @functools.cached_property
    def _args_signature(self) -> Signature:
        return Signature.of(self.args(self.stage.start))

    def warn_of_idle_terms(self, report: StepReport) -> None:
        for name in self.stage.terms:
            if self.schedule.config.loss[name].weight and name not in report.training_terms:
                log.warning(
                    f"Warning: loss.{name} has a weight, but its gradient reaches no parameter: it trains nothing."
                )


def pmap_step(
    function: Callable[..., object],
    program: TrainStep,
    purpose: str,
    out_axes: tuple[None, int] | None = None,
) -> Executable:
    """`function` on all devices. It takes the state, whose memory it reuses, each device's batch, and the rest."""
    mapped = jax.pmap(
        function,
        AXIS,
        in_axes=(None, 0, None),
        out_axes=out_axes,
        devices=program.devices.all,
        donate_argnums=0,
    )
    return Executable(mapped, purpose, KEEP_REMAT_BARRIERS if program.remat and on_cpu() else None)


@traced_once
def fused_step(program: TrainStep, state: Signature) -> tuple[FusedArrays, Executable]:
    """`train_step` for a state whose small arrays are stacked, since an accelerator's host pays for each array."""
    leaves = jax.tree.leaves_with_path(state.abstract_values())
    fused = FusedArrays([None] * len(leaves)) if on_cpu() else FusedArrays.of_state(leaves)

    def train_step(stacked: Leaves, examples: DeviceExamples, args: StepArgs) -> tuple[object, StepReport]:
        new, report = program.train_step(state.structure.unflatten(fused.unstack(stacked)), examples, args)
        return fused.stack(jax.tree.leaves(new)), report

    return fused, pmap_step(train_step, program, "the training step")


class DeviceState:
    """One run's state on the devices, with the compiled step that advances it."""

    def __init__(self, step: StageStep, state: State) -> None:
        self._step, self._signature = step, Signature.of(state)
        self._fused, self._train_step = fused_step(step.program, self._signature)
        self._arrays = step.devices.replicate(self._fused.stack(jax.tree.leaves(state)))

    def advance(self, examples: DeviceExamples, done: int) -> StepReport:
        """Queues the step that follows `done` earlier ones."""
        self._arrays, report = self._train_step(self._arrays, examples, self._step.args(done))
        return report

    def get(self) -> State:
        """The state, which is valid until the next step reuses its memory."""
        return self._signature.structure.unflatten(self._fused.unstack_on_host(self._arrays))

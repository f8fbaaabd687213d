"""The training step as the host sees it: compiled once, and called with each step's numbers."""

import functools
import logging
from typing import Self

import jax
import numpy as np

from vcc_jax.batches.augmentations import bind_augmentations
from vcc_jax.batches.batch import Summary
from vcc_jax.batches.examples import DeviceExamples, blank_summary
from vcc_jax.configuration.keys import holds_code
from vcc_jax.runs.fingerprints import compilation_key
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.runtime.terms import Terms
from vcc_jax.training.optimizers import find_optimizer, initial_state
from vcc_jax.training.plan import Plan, Stage
from vcc_jax.training.program import Extras, Metrics, Program, State, split_params

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=8)
def _compiled(program: Program) -> tuple[Program, jax.stages.Wrapped]:
    """Equal programs share one function, and the program that tracing it fills in."""
    return program, program.devices.pmap(program.train_step, donate=True)


class Step:
    """Runs one stage of a plan a step at a time. Call it within `method.numerics()`."""

    def __init__(self, method: Method, plan: Plan, stage: Stage, devices: Devices, summary: Summary) -> None:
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
        program = Program(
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
        )
        self.program, self.function = _compiled(program)
        self.slots = devices.slots(train.batch_size, train.batch_size // program.microbatch_size)
        self._summary = devices.replicate(method.cast(summary))
        self._options = devices.replicate(method.cast(options))
        self._by_shapes: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}
        self._compiler_options = None
        # pmap takes compiler options only when it is compiled ahead, which does not work across hosts.
        if config.remat and devices.are_cpus and jax.process_count() == 1:
            from vcc_jax.runtime.cpu import KEEP_REMAT_BARRIERS

            self._compiler_options = KEEP_REMAT_BARRIERS

    @classmethod
    def for_tracing(cls, method: Method, plan: Plan, stage: Stage) -> Self:
        """On one device, with a made-up summary."""
        summary = blank_summary(method.canvas, method.model.classes)
        return cls(method, plan, stage, Devices(tuple(jax.local_devices()[:1])), summary)

    def fresh_state(self, variables: Variables) -> State:
        """The variables with a new optimiser state, on the host."""
        trained, _ = split_params(variables["params"], self.stage.freeze)
        numbers = self.plan.numbers(self.stage, self.stage.start).optimizer
        optimizer = initial_state(self.program.optimizer, numbers, trained)
        return State(variables["params"], variables["batch_stats"], optimizer)

    def extras(self, step: int) -> Extras:
        cast = self.program.method.cast
        return Extras(
            numbers=cast(self.plan.numbers(self.stage, step)),
            model=cast(self.model_numbers),
            options=self._options,
            seed=np.uint32(self.plan.config.seed),
            step=np.uint32(step),
            summary=self._summary,
        )

    def compiled(self, state: State, examples: DeviceExamples) -> jax.stages.Compiled:
        shapes = tuple(array.shape for array in jax.tree.leaves(examples))
        if shapes not in self._by_shapes:
            lowered = self.function.lower(state, examples, self.extras(self.stage.start))
            self._by_shapes[shapes] = lowered.compile(self._compiler_options)
        return self._by_shapes[shapes]

    def __call__(self, state: State, examples: DeviceExamples, step: int) -> tuple[State, Metrics]:
        """Takes the step that follows `step` finished ones. The old state's memory is reused."""
        function = self.compiled(state, examples) if self._compiler_options else self.function
        return function(state, examples, self.extras(step))

    def warn_of_idle_terms(self) -> None:
        """Call it after the first step, whose tracing shows which terms reach a parameter."""
        for name in self.stage.terms:
            if self.plan.config.loss[name].weight and name not in self.program.reached:
                log.warning(
                    f"Warning: loss.{name} has a weight, but its gradient reaches no parameter: it trains nothing."
                )

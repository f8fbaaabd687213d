"""The training loop. It queues steps, and pauses now and then to validate, log and save."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax

from vcc_jax.batches.batch import Summary
from vcc_jax.errors import Interrupted, TrainingError
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.notes import RunningMeans, ValidationScores
from vcc_jax.training.logs import Line, Logs, StepMetrics
from vcc_jax.training.plan import Due, Plan, Stage
from vcc_jax.training.preparation import Prepared
from vcc_jax.training.program import State
from vcc_jax.training.progress import Progress
from vcc_jax.training.saving import Saver
from vcc_jax.training.signals import deferred_signals
from vcc_jax.training.step import Step
from vcc_jax.training.validation import log_entries, validate

# Called with the step and the fields of ValidationScores. It may raise to stop the run, as a pruner does.
OnValidation = Callable[[int, dict[str, Any]], None]


@dataclasses.dataclass
class Trainer:
    run: Run
    prepared: Prepared
    plan: Plan
    summary: Summary
    devices: Devices
    on_validation: OnValidation | None = None

    def __post_init__(self) -> None:
        self.method, self.examples = self.prepared.method, self.prepared.examples
        self.saver = Saver(self.run)
        self.metrics = StepMetrics(self.saver.latest_notes.unlogged or RunningMeans())
        self.logs: Logs | None = None  # Only the writing process has them.

    def train(self, variables: Variables | None) -> None:
        """From `variables` at step 0, or else from the latest checkpoint."""
        hosts.wait_for_all()  # Every process has seen the same checkpoints before any is written.
        with contextlib.ExitStack() as stack:
            if hosts.is_writer():
                self.logs = stack.enter_context(contextlib.closing(Logs(self.run, self.saver.saved_step)))
            self.signals = stack.enter_context(deferred_signals())
            stack.enter_context(self.method.numerics())
            try:
                for stage in self.plan.stages():
                    if self.saver.saved_step < stage.stop:
                        variables = self._train_stage(stage, variables)
            except TrainingError as error:
                saved = self.saver.saved_step
                kept = f" The checkpoint of step {saved} is kept." if saved else ""
                raise TrainingError(f"{error}{kept}") from None

    def _train_stage(self, stage: Stage, variables: Variables | None) -> Variables:
        take_step = Step(self.method, self.plan, stage, self.devices, self.summary)
        state = self.devices.replicate(self._starting_state(take_step, variables))
        steps = range(self.saver.saved_step, stage.stop)
        stream = self.prepared.batches(take_step, steps)
        with stream as batches, Progress(stage.name, steps, self.plan) as progress:
            for done, examples in zip(steps, progress.speed.timed(batches), strict=True):
                step = done + 1
                state, metrics = take_step(state, examples, done)
                if done == steps.start:
                    take_step.warn_of_idle_terms()
                self.metrics.queue(step, metrics)
                progress.advance(metrics["loss"])

                due = self.plan.due_after(stage, step)
                stop_signal = self._agreed_signal(due)
                if any(due) or stop_signal:
                    self._pause(state, stage, step, due, stop_signal, progress)
                    progress.speed.restart()
        return jax.device_get(state.variables)

    def _starting_state(self, take_step: Step, variables: Variables | None) -> State:
        if variables is not None:
            return take_step.fresh_state(variables)
        shapes = self.method.variable_shapes()
        if self.saver.saved_step == take_step.stage.start:  # Each stage has an optimiser of its own.
            return take_step.fresh_state(self.saver.latest.restore(shapes))
        return self.saver.latest.restore(take_step.fresh_state(shapes))

    def _agreed_signal(self, due: Due) -> int:
        """All processes must stop at the same step, so they ask each other only where all wait anyway."""
        if any(due) or jax.process_count() == 1:
            return hosts.largest(max(self.signals, default=0))
        return 0

    def _pause(
        self, state: State, stage: Stage, step: int, due: Due, stop_signal: int, progress: Progress
    ) -> None:
        self.metrics.fetch()
        speeds = progress.speed.rates()  # Before validation, whose time is not training's.
        scores = self._validate(state.variables, stage, step) if due.validation else None
        if due.log:
            rate = self.plan.learning_rate(stage, step - 1 - stage.start)
            line = {**self.metrics.unlogged.take(), "learning_rate": rate, **speeds, **log_entries(scores)}
            self._log(step, line, progress)
        if due.checkpoint or stop_signal:
            self.saver.save_latest(state, step, self.metrics.unlogged)
        if stop_signal and step < self.plan.steps:
            raise Interrupted(f"Stopped and saved at step {step}. The same command resumes.", stop_signal)
        if scores and self.on_validation:
            self.on_validation(step, scores.as_dict())

    def _validate(self, variables: Variables, stage: Stage, step: int) -> ValidationScores:
        forward = Forward(self.method.with_model(**stage.model), self.devices, self.summary)
        scores = validate(forward, variables, self.examples, self.plan.config.train.batch_size, step)
        if stage.stop == self.plan.steps:  # Only the last stage's model predicts.
            self.saver.keep_if_best(variables, step, scores)
        return scores

    def _log(self, step: int, line: Line, progress: Progress) -> None:
        if self.logs:
            epoch = step / self.plan.steps_per_epoch
            self.logs.write({"step": step, "epoch": epoch, **line, "time": int(time.time())})
            progress.show(step, line)

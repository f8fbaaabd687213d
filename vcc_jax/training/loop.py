"""The training loop. It queues steps, and pauses now and then to validate, log and save."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

import jax

from vcc_jax.batches.batch import Summary
from vcc_jax.errors import Interrupted, TrainingError
from vcc_jax.runs.run import STOPPED_EARLY, Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.feature_cache import Loader
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.notes import RunningMeans, ValidationScores
from vcc_jax.training.averaging import updated_average
from vcc_jax.training.loggers.disclosure import shared_settings
from vcc_jax.training.logs import Line, Logs, StepMetrics
from vcc_jax.training.plan import Due, Plan, Stage
from vcc_jax.training.preparation import Prepared
from vcc_jax.training.program import State
from vcc_jax.training.progress import Progress
from vcc_jax.training.saving import Saver
from vcc_jax.training.signals import deferred_signals
from vcc_jax.training.step import Step
from vcc_jax.training.validation import log_entries, validate

log = logging.getLogger(__name__)

# Called with the step, and the scores and thresholds by name. It may raise to stop the run, as a pruner does.
OnValidation = Callable[[int, dict[str, float | None]], None]


@dataclasses.dataclass
class Trainer:
    run: Run
    prepared: Prepared
    plan: Plan
    summary: Summary
    devices: Devices
    on_validation: OnValidation | None = None

    def __post_init__(self) -> None:
        self.method, self.config = self.prepared.method, self.plan.config
        self.saver = Saver(self.run, self.prepared.criterion, is_averaged=self.config.train.ema is not None)
        self.metrics = StepMetrics(self.saver.latest_notes.unlogged or RunningMeans())
        self.logs: Logs | None = None  # Only the writing process has them.
        self.average: Variables | None = None  # Of the current stage's weights, with `train.ema`.
        self.validation_examples: Loader = self.prepared.examples  # Each stage adds its cached features.

    def train(self, variables: Variables | None) -> None:
        """From `variables` at step 0, or else from the latest checkpoint."""
        hosts.wait_for_all()  # Every process has seen the same checkpoints before any is written.
        with contextlib.ExitStack() as stack:
            if hosts.is_writer():
                settings = shared_settings(self.config, self.prepared.dataset.cases)
                logs = Logs(self.run, self.saver.saved_step, self.config.train.loggers, settings)
                self.logs = stack.enter_context(contextlib.closing(logs))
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
        state, self.average = self.devices.replicate(self._starting_state(take_step, variables))
        steps, decay = range(self.saver.saved_step, stage.stop), self.config.train.ema
        stream = self.prepared.batches(take_step, steps, state.variables)
        self.validation_examples = self.prepared.with_features("validation", stage, state.variables)
        with stream as batches, Progress(stage.name, steps, self.plan, self.saver.criterion.name) as progress:
            for done, examples in zip(steps, progress.speed.timed(batches), strict=True):
                step = done + 1
                state, metrics = take_step(state, examples, done)
                if self.average is not None and decay is not None:
                    self.average = updated_average(self.average, state.variables, decay, step - stage.start)
                if done == steps.start:
                    take_step.warn_of_idle_terms()
                self.metrics.queue(step, metrics)
                progress.advance(metrics["loss"])

                due = self.plan.due_after(stage, step)
                stop_signal = self._agreed_signal(due)
                if any(due) or stop_signal:
                    if self._pause(state, stage, step, due, stop_signal, progress):
                        break
                    progress.speed.restart()
        return jax.device_get(state.variables)

    def _starting_state(self, take_step: Step, variables: Variables | None) -> tuple[State, Variables | None]:
        """With the average, if the run keeps one. Each stage has an optimiser and an average of its own."""
        if variables is None:
            shapes = self.method.variable_shapes()
            if self.saver.saved_step > take_step.stage.start:
                return self.saver.restore(take_step.fresh_state(shapes))
            variables = self.saver.restore_variables(shapes)
        state = take_step.fresh_state(variables)
        return state, state.variables if self.saver.is_averaged else None

    def _agreed_signal(self, due: Due) -> int:
        """All processes must stop at the same step, so they ask each other only where all wait anyway."""
        if any(due) or jax.process_count() == 1:
            return hosts.largest(max(self.signals, default=0))
        return 0

    def _pause(
        self, state: State, stage: Stage, step: int, due: Due, stop_signal: int, progress: Progress
    ) -> bool:
        """Returns whether the run stops early."""
        self.metrics.fetch()
        speeds = progress.speed.rates()  # Before validation, whose time is not training's.
        scores = self._validate(self.average or state.variables, stage, step) if due.validation else None
        stops_early = due.validation and self.plan.is_out_of_patience(self.saver.best_notes.step, step)
        if due.log:
            line = {
                **self.metrics.unlogged.take(),
                **self._rate(stage, step),
                **speeds,
                **log_entries(scores),
            }
            self._log(step, line | {STOPPED_EARLY: True} if stops_early else line, progress)
        if due.checkpoint or stop_signal or stops_early:
            self.saver.save_latest(state, self.average, step, self.metrics.unlogged)
        if stops_early:
            best = f"The best validation {self.saver.criterion.name} was at step {self.saver.best_notes.step}"
            log.info(f"Stopped early at step {step} (train.patience). {best}.")
        elif stop_signal and step < self.plan.steps:
            raise Interrupted(f"Stopped and saved at step {step}. The same command resumes.", stop_signal)
        if scores and self.on_validation:
            self.on_validation(step, scores.as_dict())
        return stops_early

    def _rate(self, stage: Stage, step: int) -> dict[str, float]:
        """Of the step just taken. The rate of an optimiser that brings its own is unknown."""
        numbers = self.plan.numbers(stage, step - 1).optimizer
        if numbers.schedule_factor is not None:
            return {"schedule_factor": numbers.schedule_factor}
        return {"learning_rate": float(numbers.learning_rate)}

    def _validate(self, variables: Variables, stage: Stage, step: int) -> ValidationScores:
        examples = self.validation_examples
        scores = validate(self.prepared, examples, stage, self.devices, self.summary, variables, step)
        if stage.stop == self.plan.steps:  # Only the last stage's model predicts.
            self.saver.keep_if_best(variables, step, scores)
        return scores

    def _log(self, step: int, line: Line, progress: Progress) -> None:
        if self.logs:
            self.logs.write(
                step, {"epoch": step / self.plan.steps_per_epoch, **line, "time": int(time.time())}
            )
            progress.show(step, line)

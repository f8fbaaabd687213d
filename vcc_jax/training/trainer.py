"""One run's side of the training loop: its state at the start of a stage, and its pauses to validate, log and save."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.errors import TrainingError
from vcc_jax.runs.run import STOPPED_EARLY, Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoint_metadata import RunningMeans, ValidationScores
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.feature_cache import Loader
from vcc_jax.runtime.method import Variables
from vcc_jax.training.data import TrainData
from vcc_jax.training.loggers.redaction import redacted_settings
from vcc_jax.training.logs import Line, Logs, StepMetrics
from vcc_jax.training.packing.packs import Member
from vcc_jax.training.saving import Saver
from vcc_jax.training.schedule import Due, Schedule, Stage
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train_step import State
from vcc_jax.training.validation import log_entries, validate

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list that receives Ctrl-C and SIGTERM. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


# Called with the step, and the scores and thresholds by name. It may raise to stop the run, as a pruner does.
OnValidation = Callable[[int, dict[str, float | None]], None]


@dataclasses.dataclass(eq=False)
class Trainer:
    run: Run
    prepared: TrainData
    plan: Schedule
    summary: DatasetStats
    devices: Devices
    variables: (
        Variables | None
    )  # That its next stage starts from. None takes them from the latest checkpoint.
    on_validation: OnValidation | None = None

    def __post_init__(self) -> None:
        self.method, self.config = self.prepared.method, self.plan.config
        self.saver = Saver(self.run, self.prepared.criterion)
        self.metrics = StepMetrics(self.saver.latest_notes.unlogged or RunningMeans())
        self.logs: Logs | None = None  # Only the writing process has them.
        self.is_finished = False
        self._validation_examples: Loader = self.prepared.examples  # Each stage adds its cached features.

    def open(self, stack: contextlib.ExitStack) -> None:
        """`stack` closes the logs, and waits for the checkpoints."""
        hosts.wait_for_all()  # Every process has seen the same checkpoints before any is written.
        if hosts.is_writer():
            settings = redacted_settings(self.config, self.prepared.dataset.cases)
            logs = Logs(self.run, self.saver.saved_step, self.config.train.loggers, settings)
            self.logs = stack.enter_context(contextlib.closing(logs))
        stack.callback(self.saver.wait)

    @property
    def stage(self) -> Stage:
        """The one that its next step belongs to."""
        return next(stage for stage in self.plan.stages() if self.saver.saved_step < stage.stop)

    def next_step(self) -> StageStep:
        with self.method.numerics():
            return StageStep(self.method, self.plan, self.stage, self.devices, self.summary)

    def as_member(self, step: StageStep) -> Member:
        state = self._starting_state(step)
        self._validation_examples = self.prepared.with_features("validation", step.stage, state.variables)
        return Member(step, state, range(self.saver.saved_step, step.stage.stop))

    def _starting_state(self, step: StageStep) -> State:
        """Each stage has an optimiser and an average of its own."""
        if self.variables is not None:
            return step.fresh_state(self.variables)
        shapes = self.method.variable_shapes()
        if self.saver.saved_step > step.stage.start:
            return self.saver.restore(step.fresh_state(shapes))
        return step.fresh_state(self.saver.restore_variables(shapes, self.config.train.ema is not None))

    def pause(
        self,
        state: Callable[[], State],
        stage: Stage,
        step: int,
        due: Due,
        speeds: Line,
        is_stopping: bool,
    ) -> Line:
        """Does what is due after `step`, and returns what it has logged."""
        self.saver.raise_failures()
        self.metrics.fetch()
        scores = self._validate(state(), stage, step) if due.validation else None
        stops_early = due.validation and self.plan.is_out_of_patience(self.saver.best_notes.step, step)
        line: Line = {}
        if due.log:
            line = {
                **self.metrics.unlogged.take(),
                **self._rate(stage, step),
                **speeds,
                **log_entries(scores),
            }
            self._log(step, {**line, STOPPED_EARLY: True} if stops_early else line)
        if due.checkpoint or is_stopping or stops_early:
            self.saver.save_latest(state(), step, self.metrics.unlogged)
        if stops_early:
            best = f"The best validation {self.saver.criterion.name} was at step {self.saver.best_notes.step}"
            log.info(f"Stopped early at step {step} (train.patience). {best}.")
        self.is_finished = stops_early or step == self.plan.steps
        starts_a_stage = step == stage.stop and not self.is_finished
        self.variables = jax.tree.map(np.array, state().variables) if starts_a_stage else None
        if scores and self.on_validation and (self.is_finished or not is_stopping):
            self.on_validation(step, scores.as_dict())
        return line

    def explained(self, error: Exception) -> Exception:
        """Says what is left of a run that has diverged."""
        if isinstance(error, TrainingError) and self.saver.saved_step:
            return TrainingError(f"{error} The checkpoint of step {self.saver.saved_step} is kept.")
        return error

    def _rate(self, stage: Stage, step: int) -> dict[str, float]:
        """Of the step just taken. The rate of an optimiser that brings its own is unknown."""
        numbers = self.plan.numbers(stage, step - 1).optimizer
        if numbers.schedule_factor is not None:
            return {"schedule_factor": numbers.schedule_factor}
        return {"learning_rate": float(numbers.learning_rate)}

    def _validate(self, state: State, stage: Stage, step: int) -> ValidationScores:
        def placed(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
            return array if isinstance(array, jax.Array) else self.devices.replicate(array)

        variables = jax.tree.map(placed, state.average or state.variables)
        examples = self._validation_examples
        scores = validate(self.prepared, examples, stage, self.devices, self.summary, variables, step)
        if stage.stop == self.plan.steps:  # Only the last stage's model predicts.
            self.saver.keep_if_best(variables, step, scores)
        return scores

    def _log(self, step: int, line: Line) -> None:
        if self.logs:
            self.logs.write(
                step, {"epoch": step / self.plan.steps_per_epoch, **line, "time": int(time.time())}
            )

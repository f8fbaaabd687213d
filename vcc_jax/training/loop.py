"""The training loop: steps, logs, validation and checkpoints."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.loading import CaseExamples
from vcc_jax.batches.stream import training_batches
from vcc_jax.errors import Interrupted, TrainingError
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.training.logs import Logs, RunningMeans
from vcc_jax.training.plan import Plan, Stage
from vcc_jax.training.progress import Progress
from vcc_jax.training.signals import deferred_signals
from vcc_jax.training.step import State, Step
from vcc_jax.training.validation import is_better, validate

log = logging.getLogger(__name__)

# Called with the step and the validation scores. It may raise to stop the run, as a sweep's pruner does.
OnValidation = Callable[[int, dict[str, Any]], None]


def _first_non_finite(metrics: dict[str, float]) -> str | None:
    """A term if one is to blame, else the total or the gradient."""
    names = sorted(metrics, key=lambda name: (not name.startswith("loss/"), name != "loss"))
    return next((name for name in names if not math.isfinite(metrics[name])), None)


@dataclasses.dataclass
class Trainer:
    run: Run
    method: Method
    plan: Plan
    examples: CaseExamples
    summary: Summary
    devices: Devices
    on_validation: OnValidation | None = None

    def __post_init__(self) -> None:
        self.latest, self.best = Slot(self.run.latest), Slot(self.run.best)
        notes = self.latest.notes().to_stored() if self.latest.notes() else {"step": 0}
        self.saved_step = notes["step"]
        self.unlogged = RunningMeans(**notes.get("unlogged", {}))
        self.best_notes = self.best.notes()

    def train(self, variables: Variables | None) -> None:
        """From `variables` at step 0, or else from the latest checkpoint."""
        hosts.wait_for_all()  # Every process has seen the same checkpoints before any is written.
        self.logs = Logs(self.run, self.saved_step) if hosts.is_writer() else None
        try:
            with self.method.numerics(), deferred_signals() as self.signals:
                for stage in self.plan.stages():
                    if self.saved_step < stage.stop:
                        variables = self._train_stage(stage, variables)
        except TrainingError as error:
            kept = f"The checkpoint of step {self.saved_step} is kept." if self.saved_step else ""
            raise TrainingError(f"{error} {kept}".strip()) from None
        finally:
            if self.logs:
                self.logs.close()

    def _starting_state(self, step: Step, variables: Variables | None) -> State:
        if variables is not None:
            return step.fresh_state(variables)
        shapes = self.method.variable_shapes()
        if self.saved_step == step.stage.start:
            return step.fresh_state(self.latest.restore(shapes))
        return self.latest.restore(step.fresh_state(shapes))

    def _train_stage(self, stage: Stage, variables: Variables | None) -> Variables:
        train = self.plan.config.train
        take_step = Step(self.method, self.plan, stage, self.devices, self.summary)
        forward = Forward(self.method.with_model(**stage.model), self.devices, self.summary)
        state = self.devices.replicate(self._starting_state(take_step, variables))
        steps = range(self.saved_step, stage.stop)
        stream = training_batches(
            self.examples,
            self.examples.dataset.indices("train"),
            take_step.slots,
            self.devices.shard,
            batch_size=train.batch_size,
            seed=self.plan.config.seed,
            steps=steps,
            longest=self.examples.longest,
        )
        unread: dict[int, dict[str, jax.Array]] = {}
        with stream as batches, Progress(stage.name, steps, self.plan) as progress:
            for done, examples in zip(steps, progress.timed(batches), strict=True):
                step = done + 1
                state, unread[step] = take_step(state, examples, done)
                if done == steps.start:
                    self._report_idle_terms(take_step)
                progress.advance(unread[step]["loss"])

                validating = self.plan.validates_at(step) or step == stage.stop
                logging_ = validating or step % train.log_every == 0
                saving = step == stage.stop or step % train.checkpoint_every == 0
                # Processes must agree on the step to stop at, so they ask each other only where all wait anyway.
                asking = logging_ or saving or jax.process_count() == 1
                stop_signal = hosts.largest(max(self.signals, default=0)) if asking else 0
                if not (logging_ or saving or stop_signal):
                    continue

                self._read(unread)
                line = {
                    "learning_rate": self.plan.learning_rate(stage, done - stage.start),
                    **progress.rates(),
                }
                if validating:
                    scores = self._validate(forward, state, stage, step)
                    line |= {f"validation/{name}": scores[name] for name in ("auc", "accuracy", "loss")}
                if logging_:
                    self._log(step, self.unlogged.take() | line, progress)
                if saving or stop_signal:
                    self._save_latest(state, step)
                if stop_signal and step < self.plan.steps:
                    raise Interrupted(
                        f"Stopped and saved at step {step}. The same command resumes.", stop_signal
                    )
                if validating and self.on_validation:
                    self.on_validation(step, scores)
                progress.restart_clock()
        return jax.device_get({name: state[name] for name in ("params", "batch_stats")})

    def _report_idle_terms(self, step: Step) -> None:
        for name in step.stage.terms:
            if self.plan.config.loss[name].weight and name not in step.program.reached:
                log.warning(
                    f"Warning: loss.{name} has a weight, but its gradient reaches no parameter: it trains nothing."
                )

    def _read(self, unread: dict[int, dict[str, jax.Array]]) -> None:
        """Fetches the metrics of the steps since the last reading, all of which must have been finite."""
        for step, found in jax.device_get(unread).items():
            metrics = {name: float(value) for name, value in found.items()}
            if name := _first_non_finite(metrics):
                raise TrainingError(f"{name} is not finite ({metrics[name]}) at step {step}.")
            self.unlogged.add(metrics)
        unread.clear()

    def _validate(self, forward: Forward, state: State, stage: Stage, step: int) -> dict[str, Any]:
        scores = validate(
            forward,
            {n: state[n] for n in ("params", "batch_stats")},
            self.examples,
            self.plan.config.train.batch_size,
            step,
        )
        is_last_stage = stage.stop == self.plan.steps  # Only its model predicts.
        if is_last_stage and is_better(scores, self.best_notes):
            self.best_notes = scores | {"step": step}
            self._save(self.best, {name: state[name] for name in ("params", "batch_stats")}, self.best_notes)
            if hosts.is_writer():
                tidy_evaluations(self.run)
        return scores

    def _log(self, step: int, line: dict[str, Any], progress: Progress) -> None:
        if self.logs:
            self.logs.write(
                {"step": step, "epoch": step / self.plan.steps_per_epoch, **line, "time": int(time.time())}
            )
            progress.show(step, line)

    def _save_latest(self, state: State, step: int) -> None:
        self._save(self.latest, state, {"step": step, "unlogged": dataclasses.asdict(self.unlogged)})
        self.saved_step = step
        if hosts.is_writer() and not self.run.record.checkpointed:
            self.run.write_record(dataclasses.replace(self.run.record, checkpointed=True))

    def _save(self, slot: Slot, state: State, notes: dict[str, Any]) -> None:
        arrays = jax.device_get(state)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(arrays)):
            raise TrainingError(f"The weights or their statistics are not finite at step {notes['step']}.")
        if hosts.is_writer():
            slot.save(arrays, notes)
        hosts.wait_for_all()

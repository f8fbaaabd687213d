"""A run's two checkpoints while it trains: the latest, to resume from, and the best, to predict with."""

import dataclasses

import jax
import numpy as np

from vcc_jax.errors import TrainingError
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.notes import Notes, RunningMeans, ValidationScores
from vcc_jax.training.program import State
from vcc_jax.training.validation import is_better


class Saver:
    """Every process calls it at the same steps, and one of them writes."""

    def __init__(self, run: Run) -> None:
        self.run, self.latest, self.best = run, Slot(run.latest), Slot(run.best)
        self.latest_notes = self.latest.notes() or Notes(step=0)
        self.best_notes = self.best.notes() or Notes(step=0)

    @property
    def saved_step(self) -> int:
        return self.latest_notes.step

    def save_latest(self, state: State, step: int, unlogged: RunningMeans) -> None:
        notes = Notes(step, unlogged=unlogged)
        self._save(self.latest, state, notes)
        self.latest_notes = notes
        if hosts.is_writer() and not self.run.record.checkpointed:
            self.run.write_record(dataclasses.replace(self.run.record, checkpointed=True))

    def keep_if_best(self, variables: Variables, step: int, scores: ValidationScores) -> None:
        if not is_better(scores, self.best_notes.scores):
            return
        self.best_notes = Notes(step, scores)
        self._save(self.best, variables, self.best_notes)
        if hosts.is_writer():
            tidy_evaluations(self.run)

    def _save(self, slot: Slot, tree: State | Variables, notes: Notes) -> None:
        arrays = jax.device_get(tree)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(arrays)):
            raise TrainingError(f"The weights or their statistics are not finite at step {notes.step}.")
        if hosts.is_writer():
            slot.save(arrays, notes)
        hosts.wait_for_all()

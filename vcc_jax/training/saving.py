"""A run's two checkpoints while it trains: the latest, to resume from, and the best, to predict with."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from vcc_jax.errors import TrainingError
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.notes import Notes, RunningMeans, ValidationScores
from vcc_jax.training.criterion import Criterion
from vcc_jax.training.program import State

_UNAVERAGED = "unaveraged"


def _stored(state: State, average: Variables | None) -> dict[str, object]:
    """An average takes the weights' place, so that whatever reads a checkpoint predicts with it."""
    if average is None:
        return state._asdict()
    return state._asdict() | average | {_UNAVERAGED: state.variables}


class Saver:
    """Every process calls it at the same steps, and one of them writes."""

    def __init__(self, run: Run, criterion: Criterion, is_averaged: bool) -> None:
        self.run, self.latest, self.best = run, Slot(run.latest), Slot(run.best)
        self.criterion, self.is_averaged = criterion, is_averaged
        self.latest_notes = self.latest.notes() or Notes(step=0)
        self.best_notes = self.best.notes() or Notes(step=0)

    @property
    def saved_step(self) -> int:
        return self.latest_notes.step

    def restore_variables(self, like: Variables) -> Variables:
        """The latest ones that were trained, which are not their average."""
        if self.is_averaged:
            return self.latest.restore({_UNAVERAGED: like})[_UNAVERAGED]
        return self.latest.restore(like)

    def restore(self, like: State) -> tuple[State, Variables | None]:
        """The latest state, and its average if the run keeps one."""
        if not self.is_averaged:
            return self.latest.restore(like), None
        checkpoint = self.latest.read()
        averaged = checkpoint.shaped_like(like)
        trained = checkpoint.shaped_like({_UNAVERAGED: like.variables})[_UNAVERAGED]
        return averaged._replace(**trained), averaged.variables

    def save_latest(self, state: State, average: Variables | None, step: int, unlogged: RunningMeans) -> None:
        notes = Notes(step, unlogged=unlogged)
        self._save(self.latest, _stored(state, average), notes)
        self.latest_notes = notes
        if hosts.is_writer() and not self.run.record.checkpointed:
            self.run.write_record(dataclasses.replace(self.run.record, checkpointed=True))

    def keep_if_best(self, variables: Variables, step: int, scores: ValidationScores) -> None:
        if not self._is_best(scores):
            return
        self.best_notes = Notes(step, scores)
        self._save(self.best, variables, self.best_notes)
        if hosts.is_writer():
            tidy_evaluations(self.run)

    def _is_best(self, scores: ValidationScores) -> bool:
        """While the score is undefined, the latest win: with one class, the loss favours leaning to it."""
        best = self.best_notes.scores.as_dict() if self.best_notes.scores else {}
        if best.get(self.criterion.name) is None:
            return True
        return self.criterion.rank(scores.as_dict()) > self.criterion.rank(best)

    def _save(self, slot: Slot, tree: Mapping[str, object], notes: Notes) -> None:
        arrays = jax.device_get(tree)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(arrays)):
            raise TrainingError(f"The weights or their statistics are not finite at step {notes.step}.")
        if hosts.is_writer():
            slot.save(arrays, notes)
        hosts.wait_for_all()

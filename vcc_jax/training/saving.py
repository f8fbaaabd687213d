"""A run's two checkpoints while it trains: the latest, to resume from, and the best, to predict with.

Training waits only for a copy of the arrays on their device. They are written in the background.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.errors import TrainingError
from vcc_jax.ops.platform import uses_cpu_kernels
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoint_metadata import CheckpointMetadata, RunningMeans, ValidationScores
from vcc_jax.runtime.checkpoints import CheckpointDir
from vcc_jax.runtime.method import Collection, Variables
from vcc_jax.training.monitor import Monitor
from vcc_jax.training.train_step import State

_UNAVERAGED = "unaveraged"


def _stored(state: State) -> Collection:
    """An average takes the weights' place, so that whatever reads a checkpoint predicts with it."""
    stored = {**state.variables, "optimizer": state.optimizer}
    if state.average is None:
        return stored
    return stored | state.average | {_UNAVERAGED: state.variables}


@jax.jit
def _finite_on_device(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()


def _is_finite(tree: object) -> bool:
    """Each array is checked where it is. A CPU's arrays are in NumPy's reach, which needs no compilation."""
    leaves = jax.tree.leaves(tree)
    on_device = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not uses_cpu_kernels()]
    on_host = [leaf for leaf in leaves if not isinstance(leaf, jax.Array) or uses_cpu_kernels()]
    is_finite = all(np.isfinite(leaf).all() for leaf in on_host)
    return is_finite and (not on_device or bool(_finite_on_device(on_device)))


def _copied(tree: object) -> object:
    """The next step reuses the memory of the arrays on the devices."""
    leaves, structure = jax.tree.flatten(tree)
    live = {
        place: leaf.addressable_data(0) for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)
    }
    copies = jax.device_put(live, may_alias=False)
    return jax.tree.unflatten(structure, [copies.get(place, leaf) for place, leaf in enumerate(leaves)])


class Saver:
    """Every process calls it at the same steps, and one of them writes."""

    def __init__(self, run: Run, criterion: Monitor) -> None:
        self.run, self.latest, self.best = run, CheckpointDir(run.latest), CheckpointDir(run.best)
        self.criterion = criterion
        self.latest_notes = self.latest.notes() or CheckpointMetadata(step=0)
        self.best_notes = self.best.notes() or CheckpointMetadata(step=0)
        self._writing: dict[CheckpointDir, Future[None]] = {}

    @property
    def saved_step(self) -> int:
        return self.latest_notes.step

    def restore_variables(self, like: Variables, is_averaged: bool) -> Variables:
        """The latest ones that were trained, which are not their average."""
        self.wait()
        if is_averaged:
            return self.latest.restore({_UNAVERAGED: like})[_UNAVERAGED]
        return self.latest.restore(like)

    def restore(self, like: State) -> State:
        self.wait()
        stored = self.latest.restore(_stored(like))
        state = State(stored["params"], stored["batch_stats"], stored["optimizer"])
        if like.average is None:
            return state
        return state._replace(**stored[_UNAVERAGED], average=state.variables)

    def save_latest(self, state: State, step: int, unlogged: RunningMeans) -> None:
        notes = CheckpointMetadata(
            step, unlogged=dataclasses.replace(unlogged)
        )  # A copy, as training goes on adding to it.
        self._save(self.latest, _stored(state), notes, self._note_checkpoint)
        self.latest_notes = notes

    def _note_checkpoint(self) -> None:
        if not self.run.record.checkpointed:
            self.run.write_record(dataclasses.replace(self.run.record, checkpointed=True))

    def keep_if_best(self, variables: Variables, step: int, scores: ValidationScores) -> None:
        if self._is_best(scores):
            self.best_notes = CheckpointMetadata(step, scores)
            self._save(self.best, variables, self.best_notes, lambda: tidy_evaluations(self.run))

    def _is_best(self, scores: ValidationScores) -> bool:
        """While the score is undefined, the latest win: with one class, the loss favours leaning to it."""
        best = self.best_notes.scores.as_dict() if self.best_notes.scores else {}
        if best.get(self.criterion.name) is None:
            return True
        return self.criterion.rank(scores.as_dict()) > self.criterion.rank(best)

    def _save(
        self,
        slot: CheckpointDir,
        tree: Mapping[str, object],
        notes: CheckpointMetadata,
        then: Callable[[], None],
    ) -> None:
        if not _is_finite(tree):
            raise TrainingError(f"The weights or their statistics are not finite at step {notes.step}.")
        if not hosts.is_writer():
            return
        if slot in self._writing:
            self._writing[slot].result()  # So that copies do not pile up behind a slow disk.
        copy, earlier = _copied(tree), list(self._writing.values())

        def write() -> None:
            # A latest checkpoint must not pass a best one that failed, which resuming would then never redo.
            while earlier:
                earlier.pop().result()
            slot.save(jax.device_get(copy), notes)
            then()

        self._writing[slot] = slot.in_background(write)

    def raise_failures(self) -> None:
        """Of the saves that have ended."""
        for save in self._writing.values():
            if save.done():
                save.result()

    def wait(self) -> None:
        """Until all is on the disk. It raises if a save has failed."""
        concurrent.futures.wait(self._writing.values())
        self.raise_failures()

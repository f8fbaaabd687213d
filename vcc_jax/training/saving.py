"""A run's two checkpoints while it trains: the latest, to resume from, and the best, to predict with.

Training waits only for a copy of the arrays on their device. They are written in the background.
"""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.errors import TrainingError
from vcc_jax.ops.platform import on_cpu
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import CheckpointDir, CheckpointMetadata, RunningMeans, ValidationScores
from vcc_jax.runtime.method import Collection, Variables
from vcc_jax.training.monitor import Monitor
from vcc_jax.training.train_step import State

_UNAVERAGED = "unaveraged"
_MOST_QUEUED = 2  # Saves, so that copies do not pile up behind a slow disk.


def _stored(state: State) -> Collection:
    """The state as it is saved. An average takes the weights' place, so that whatever reads it predicts with that."""
    stored = {**state.variables, "optimizer": state.optimizer}
    if state.average is None:
        return stored
    return stored | state.average | {_UNAVERAGED: state.variables}


@jax.jit
def _finite_on_device(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()


def _is_finite(tree: object) -> bool:
    """Whether all arrays are finite. Those of a CPU are in NumPy's reach, which needs no compilation."""
    leaves = jax.tree.leaves(tree)
    on_device = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not on_cpu()]
    on_host = [leaf for leaf in leaves if not isinstance(leaf, jax.Array) or on_cpu()]
    is_finite = all(np.isfinite(leaf).all() for leaf in on_host)
    return is_finite and (not on_device or bool(_finite_on_device(on_device)))


def _copied(tree: object) -> object:
    """A copy of the arrays on the devices, whose memory the next step reuses."""
    leaves, structure = jax.tree.flatten(tree)
    live = {
        place: leaf.addressable_data(0) for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)
    }
    copies = jax.device_put(live, may_alias=False)
    return jax.tree.unflatten(structure, [copies.get(place, leaf) for place, leaf in enumerate(leaves)])


class Saver:
    """A run's checkpoints. Every process calls it at the same steps, and one of them writes."""

    def __init__(self, run: Run, monitor: Monitor) -> None:
        self.run, self.latest, self.best = run, CheckpointDir(run.latest), CheckpointDir(run.best)
        self.monitor = monitor
        self.latest_metadata = self.latest.notes() or CheckpointMetadata(step=0)
        self.best_metadata = self.best.notes() or CheckpointMetadata(step=0)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
        self._queue: collections.deque[Future[None]] = collections.deque()

    @property
    def saved_step(self) -> int:
        return self.latest_metadata.step

    def restore_variables(self, like: Variables, is_averaged: bool) -> Variables:
        """The latest checkpoint's trained variables, as opposed to their average."""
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
        # Training adds to the original.
        metadata = CheckpointMetadata(step, unlogged=dataclasses.replace(unlogged))
        self._save(self.latest, _stored(state), metadata, self._note_checkpoint)
        self.latest_metadata = metadata

    def _note_checkpoint(self) -> None:
        if not self.run.record.checkpointed:
            self.run.write_record(dataclasses.replace(self.run.record, checkpointed=True))

    def keep_if_best(self, variables: Variables, step: int, scores: ValidationScores) -> None:
        if self._is_best(scores):
            self.best_metadata = CheckpointMetadata(step, scores)
            self._save(self.best, variables, self.best_metadata, lambda: tidy_evaluations(self.run))

    def _is_best(self, scores: ValidationScores) -> bool:
        """While the score is undefined, the latest win: with one class, the loss favours leaning to it."""
        best = self.best_metadata.scores.as_dict() if self.best_metadata.scores else {}
        if best.get(self.monitor.name) is None:
            return True
        return self.monitor.rank(scores.as_dict()) > self.monitor.rank(best)

    def _save(
        self,
        folder: CheckpointDir,
        tree: Mapping[str, object],
        metadata: CheckpointMetadata,
        then: Callable[[], None],
    ) -> None:
        if not _is_finite(tree):
            raise TrainingError(f"The weights or their statistics are not finite at step {metadata.step}.")
        if not hosts.is_writer():
            return
        while len(self._queue) >= _MOST_QUEUED:
            self._queue.popleft().result()
        copy, earlier = _copied(tree), list(self._queue)

        def write() -> None:
            # A latest checkpoint must not pass a best one that failed, which resuming would then never redo.
            while earlier:
                earlier.pop().result()
            folder.save(jax.device_get(copy), metadata)
            then()

        self._queue.append(self._writer.submit(write))

    def raise_failures(self) -> None:
        """Raises the error of any save that has ended with one."""
        for save in self._queue:
            if save.done():
                save.result()

    def wait(self) -> None:
        """Waits until all is on the disk, and raises if a save has failed."""
        concurrent.futures.wait(self._queue)
        self.raise_failures()

    def close(self) -> None:
        self._writer.shutdown()
        self.raise_failures()

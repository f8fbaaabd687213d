"""Trains a pack of trials, and records in each one's state how it went."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Unpack

from vcc_jax.errors import TrainingError, UserError
from vcc_jax.evaluation.display import format_number
from vcc_jax.files import write_atomically
from vcc_jax.sweeps.faults import MachineFault, fault_of, stop_for
from vcc_jax.sweeps.folder import Folder
from vcc_jax.sweeps.objective import Order
from vcc_jax.sweeps.plan import Plan
from vcc_jax.sweeps.portable import without_folders
from vcc_jax.sweeps.trials import Point, Scores, Trial, TrialState

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    trial: Trial
    point: Point
    should_prune: Callable[[list[float]], bool] | None = None  # It is given each validation's merit so far.


class _Pruned(Exception):
    pass


class _Attempt:
    def __init__(self, task: Task, plan: Plan, folder: Folder, pack_size: int) -> None:
        self.task, self.name, self._plan, self._folder = task, task.trial.name, plan, folder
        self._pack_size, self._started = pack_size, time.perf_counter()
        self._had_started = folder.run(self.name).has_started()
        self._curve: list[float] = []
        self.has_ended = False

    def order(self) -> Order:
        config = self._plan.config(self.task.trial, self.task.point)
        return Order(config, self._folder.run(self.name), self._watch, self.end)

    def _watch(self, scores: Scores, must_go_on: bool) -> None:
        self._curve.append(self._plan.criterion.merit(scores))
        if self.task.should_prune and not must_go_on and self.task.should_prune(self._curve):
            raise _Pruned

    def _record(self, **changes: Unpack[TrialState]) -> None:
        """A pack's time is divided among its trials."""
        earlier = self._folder.state(self.name).get("seconds", 0)
        changes["seconds"] = round(earlier + (time.perf_counter() - self._started) / self._pack_size, 2)
        changes["curve"] = self._curve
        self._folder.update(self.name, **changes)
        self.has_ended = True

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):  # Else the next launch finds it running, which is as good.
            self._record(state="interrupted")

    def end(self, outcome: Scores | Exception) -> None:
        """It raises if the machine is to blame."""
        if isinstance(outcome, _Pruned):
            self._record(state="pruned")
            log.info(f"{self.name} was pruned after {len(self._curve)} validations.")
        elif isinstance(outcome, Exception):
            self._fail(outcome)
        else:
            self._record(state="finished", scores=outcome)
            name = self._plan.criterion.name
            log.info(f"{self.name} finished with validation {name} {format_number(outcome.get(name))}.")

    def _fail(self, error: Exception) -> None:
        # Its settings were accepted once, so a refusal to resume is about its files.
        cannot_resume = self._had_started and isinstance(error, UserError)
        if fault := str(error) if cannot_resume else fault_of(error):
            raise stop_for(fault, self.name) from error
        is_ours = isinstance(error, UserError | TrainingError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        self._record(state="failed", error=without_folders(message.strip().partition("\n")[0])[:500])
        details = self._folder.logs / f"{self.name}.error.txt"
        write_atomically(details, without_folders("".join(traceback.format_exception(error))))
        log.warning(f"{self.name} failed, and the sweep goes on: {message} (see {details})")


def attempt(
    tasks: Sequence[Task], plan: Plan, folder: Folder, train: Callable[[list[Order]], None]
) -> list[Task]:
    """Returns the tasks to try again alone: an error that stops a whole pack does not say whose it is."""
    attempts = [_Attempt(task, plan, folder, len(tasks)) for task in tasks]
    try:
        train([one.order() for one in attempts])
    except MachineFault:
        raise
    except Exception as error:
        unfinished = [one for one in attempts if not one.has_ended]
        if len(attempts) > 1:
            log.warning(f"The pack stopped, so its trials go on one by one: {error}")
            return [one.task for one in unfinished]
        if not unfinished:
            raise
        unfinished[0].end(error)
    finally:
        for one in attempts:
            if not one.has_ended:
                one.interrupt()
    return []

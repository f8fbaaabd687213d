"""A worker takes trials that no other has claimed, and runs them in one process to share compilations."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from vcc_jax.errors import TrainingError, UserError
from vcc_jax.evaluation.display import format_number
from vcc_jax.files import write_atomically
from vcc_jax.sweeps.faults import MachineFault, fault_of, stop_for
from vcc_jax.sweeps.objective import Order, Training
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.results import BestSettings, show_setting, status_line
from vcc_jax.sweeps.store import ENDED, Folder, Point, Scores, Trial, TrialState, without_folders
from vcc_jax.user_code.bundle import Bundle

if TYPE_CHECKING:
    from vcc_jax.sweeps.search import Search

log = logging.getLogger(__name__)

MAX_PACK = 256
USUAL_MOST = 16  # Beyond this, a larger pack gains little and delays every result.

Item = TypeVar("Item")

# What a trial has in common with others, closest first: its updates, its batches and its compiled step.
Ties = tuple[Hashable, Hashable, Hashable]


@dataclasses.dataclass(frozen=True)
class Packing:
    most: int
    is_asked_for: bool = False  # By `--pack`.

    @classmethod
    def of(cls, asked: int | None, trials: int, workers: int) -> Self:
        """By default the packs are of even sizes, and leave no worker idle."""
        if asked is not None:
            return cls(asked, is_asked_for=True)
        each = max(1, math.ceil(trials / max(1, workers)))
        return cls(math.ceil(each / math.ceil(each / USUAL_MOST)))

    def companions(
        self, first: Item, others: Sequence[Item], ties_of: Callable[[Item], Ties], has_spare_room: bool
    ) -> list[Item]:
        """Those of `others` that should train with `first`.

        The closest kin share the most work, so they come first. A CPU gains only from shared work. An
        accelerator `has_spare_room`, and would rather be full than share the work of two or three.
        """
        enough = min(self.most - 1, 3 if has_spare_room else 1)
        levels = 3 if has_spare_room or self.is_asked_for else 2
        kin: list[Item] = []
        for level, tie in enumerate(ties_of(first)[:levels]):
            if len(kin := [other for other in others if ties_of(other)[level] == tie]) >= enough:
                break
        return kin[: self.most - 1]


ALONE = Packing(1)


def check_pack(asked: int | None) -> None:
    if asked is not None and not 1 <= asked <= MAX_PACK:
        raise UserError(f"--pack must be from 1 to {MAX_PACK}.")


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


# trials.csv is written whole. It waits until that is at most this share of the time.
TABLE_TIME_SHARE = 0.02
LOOKAHEAD = 256  # The trials after one, among which its pack is sought.


@dataclasses.dataclass(frozen=True)
class Job:
    """What a launch hands to its workers."""

    bundles: tuple[Bundle, ...]  # Unpickled first, so that the functions of config files are found.
    request: Request
    code: list[str]  # Its fingerprints at the launch.
    data: Path
    out: Path
    devices: int | None
    objective: Training
    is_traced: bool  # Whether the launch has called `objective.trace`. If not, each worker does.
    packing: Packing = ALONE
    workers: int = 1

    def open(self) -> tuple[Plan, Folder]:
        plan, folder = Plan(self.request), Folder(self.out)
        stored = folder.record.definitions
        is_same = all(stored.get(name) == own for name, own in plan.definitions().items())
        if not is_same or plan.code() != self.code or plan.listing() != folder.record.trials:
            raise UserError("The study or a config was edited after the sweep was launched. Launch it again.")
        self.objective.start(self.devices)
        return plan, folder


class Worker:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        self.plan, self.folder = job.open()
        if not job.is_traced:
            job.objective.trace(list(self.plan.known_configs()), job.data, self.plan.criterion.name)
        self._leaders = BestSettings(self.folder)
        self._places = {trial["name"]: place for place, trial in enumerate(self.folder.record.trials, 1)}
        self._ties_of = functools.lru_cache(2 * LOOKAHEAD)(self._find_ties)
        self._table_due = 0.0

    def work(self) -> None:
        def search_of(trials: list[Trial]) -> str | None:
            return trials[0].method if self.plan.methods[trials[0].method].budget else None

        try:
            for method, settings in itertools.groupby(self.plan.settings(), search_of):
                if method is None:
                    self._work_through_grids(list(settings))
                else:
                    self._search(method, settings)
        except BaseException:
            with contextlib.suppress(OSError):  # A full disk must not hide why the worker stopped.
                self.folder.write_table()
            raise
        self.folder.write_table()

    def _work_through_grids(self, settings: list[list[Trial]]) -> None:
        tasks = [
            Task(trial, self.plan.methods[trial.method].grid_point(trial.setting))
            for trials in settings
            for trial in trials
        ]
        places = itertools.count()
        for trials in settings:
            for place in itertools.islice(places, len(trials)):
                self._run_with_companions(tasks, place)
            self._leaders.consider(trials)

    def _search(self, method: str, settings: Iterator[list[Trial]]) -> None:
        """One worker takes a whole setting, since its first trial decides whether the others run."""
        from vcc_jax.sweeps.search import Search

        search, packing = Search(self.plan, method, self.folder), self.job.packing
        for trials in settings:
            # Unless the user asks for it, no setting starts before all that could sway it have ended.
            room = packing.most if packing.is_asked_for else search.unswayed_settings - trials[0].setting
            round_ = [trials, *itertools.islice(settings, max(1, min(packing.most, room)) - 1)]
            own = [one for one in round_ if any(map(self._is_open, one)) and self._claim(one[0])]
            self._run_all([self._first_task(search, one) for one in own if self._is_open(one[0])])
            self._run_all([task for one in own for task in self._further_tasks(one)])
            for one in round_:
                self._leaders.consider(one)

    def _first_task(self, search: "Search", trials: Sequence[Trial]) -> Task:
        proposal = search.propose(trials[0].setting)
        states = [self.folder.state(trial.name) for trial in trials]
        begun = [state["point"] for state in states if "point" in state]  # In an earlier launch.
        return Task(trials[0], begun[0] if begun else proposal.point, proposal.should_prune)

    def _further_tasks(self, trials: Sequence[Trial]) -> list[Task]:
        """The other seeds and folds of a search's setting. They are skipped unless the first has finished."""
        first, others = self.folder.state(trials[0].name), list(filter(self._is_open, trials[1:]))
        if first["state"] == "finished":
            return [Task(trial, first["point"]) for trial in others]
        for trial in others:
            self.folder.update(trial.name, state="skipped", values=first["values"])
        return []

    def _is_open(self, trial: Trial) -> bool:
        return self.folder.state(trial.name)["state"] not in ENDED

    def _claim(self, trial: Trial) -> bool:
        return self.folder.claim(trial.name, self.number)

    def _find_ties(self, task: Task) -> Ties:
        alone = task, task, task
        if self.folder.state(task.trial.name).get("crashes"):  # Only alone can it be blamed for the next.
            return alone
        try:
            return self.job.objective.ties(
                self.plan.config(task.trial, task.point), self.folder.run(task.trial.name)
            )
        except Exception:  # Training it will meet the same error, and record it.
            return alone

    def _run_all(self, tasks: Sequence[Task]) -> None:
        for place in range(len(tasks)):
            self._run_with_companions(tasks, place)

    def _run_with_companions(self, tasks: Sequence[Task], place: int) -> None:
        first, packing = tasks[place], self.job.packing
        if not (self._is_open(first.trial) and self._claim(first.trial)):
            return
        pack = [first]
        if packing.most > 1:
            later = tasks[place + 1 : place + 1 + LOOKAHEAD]
            free = [
                one
                for one in later
                if self._is_open(one.trial) and self.folder.is_free(one.trial.name, self.number)
            ]
            if free:
                kin = packing.companions(first, free, self._ties_of, self.job.objective.has_spare_room())
                pack += [task for task in kin if self._claim(task.trial)]
        self._run(pack)

    def _run(self, pack: Sequence[Task]) -> None:
        job = self.job
        for task in pack:
            name, values = task.trial.name, self.plan.methods[task.trial.method].shown_values(task.point)
            self.folder.update(name, state="running", worker=self.number, point=task.point, values=values)
            log.info(
                f"Trial {self._places[name]} of {len(self._places)}: {name} {show_setting(values)}".strip()
            )
        self._refresh_table()
        train = functools.partial(job.objective.train_pack, data=job.data, devices=job.devices)
        for task in attempt(pack, self.plan, self.folder, train):
            self._run([task])
        self._leaders.discard(
            [task.trial for task in pack if self.folder.state(task.trial.name)["state"] == "pruned"]
        )

    def _refresh_table(self) -> None:
        if (started := time.perf_counter()) >= self._table_due:
            # Waiting for a busy disk or processor says nothing of the table's size.
            used = time.thread_time()
            log.info(status_line(self.folder.write_table(), self.plan.criterion, self.job.workers))
            self._table_due = started + (time.thread_time() - used) / TABLE_TIME_SHARE


def work(job: Job, number: int) -> None:
    Worker(job, number).work()

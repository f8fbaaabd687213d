"""A worker takes trials that no other has claimed, and runs them in one process to share compilations."""

import contextlib
import dataclasses
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from vcc_jax.configuration.user_code import Bundle
from vcc_jax.errors import TrainingError, UserError
from vcc_jax.evaluation.display import format_number
from vcc_jax.files import write_atomically
from vcc_jax.sweeps.faults import fault_of, stop_for
from vcc_jax.sweeps.folder import Folder
from vcc_jax.sweeps.objective import Training
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.portable import without_folders
from vcc_jax.sweeps.results import show_setting
from vcc_jax.sweeps.selection import Leaders
from vcc_jax.sweeps.trials import ENDED, Point, Scores, Trial, TrialState

if TYPE_CHECKING:  # Only a search needs Optuna.
    from vcc_jax.sweeps.search import Search

log = logging.getLogger(__name__)

# trials.csv is written whole. It waits until that is at most this share of the time.
TABLE_TIME_SHARE = 0.02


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

    def open(self) -> tuple[Plan, Folder]:
        plan, folder = Plan(self.request), Folder(self.out)
        stored = folder.record.definitions
        is_same = all(stored.get(name) == own for name, own in plan.definitions().items())
        if not is_same or plan.code() != self.code or plan.listing() != folder.record.trials:
            raise UserError("The study or a config was edited after the sweep was launched. Launch it again.")
        self.objective.start(self.devices)
        return plan, folder


class _Pruned(Exception):
    pass


class Worker:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        self.plan, self.folder = job.open()
        if not job.is_traced:
            job.objective.trace(list(self.plan.known_configs()), job.data, self.plan.criterion.name)
        self._leaders = Leaders(self.folder)
        self._places = {trial["name"]: place for place, trial in enumerate(self.folder.record.trials, 1)}
        self._searches: dict[str, Search] = {}
        self._table_due = 0.0

    def work(self) -> None:
        try:
            for trials in self.plan.settings():
                method = self.plan.methods[trials[0].method]
                if method.budget:
                    self._search(trials)
                else:
                    for trial in trials:
                        if self._is_open(trial) and self.folder.claim(trial.name, self.number):
                            self._run(trial, method.grid_point(trial.setting))
                self._leaders.consider(trials)
        except BaseException:
            with contextlib.suppress(OSError):  # A full disk must not hide why the worker stopped.
                self.folder.write_table()
            raise
        self.folder.write_table()

    def _is_open(self, trial: Trial) -> bool:
        return self.folder.state(trial.name)["state"] not in ENDED

    def _search(self, trials: Sequence[Trial]) -> None:
        """One worker takes the whole setting, since its first trial decides whether the others run."""
        first, *others = trials
        if not any(map(self._is_open, trials)) or not self.folder.claim(first.name, self.number):
            return
        if self._is_open(first):
            from vcc_jax.sweeps.search import Search

            if first.method not in self._searches:
                self._searches[first.method] = Search(self.plan, first.method, self.folder)
            search = self._searches[first.method]
            proposed = search.propose(first.setting)
            states = [self.folder.state(trial.name) for trial in trials]
            begun = [state["point"] for state in states if "point" in state]  # In an earlier launch.
            self._run(first, begun[0] if begun else proposed, search.should_prune)
        record = self.folder.state(first.name)
        for trial in filter(self._is_open, others):
            if record["state"] == "finished":
                self._run(trial, record["point"])
            else:
                self.folder.update(trial.name, state="skipped", values=record["values"])

    def _run(
        self, trial: Trial, point: Point, should_prune: Callable[[list[float]], bool] | None = None
    ) -> None:
        job, folder, criterion = self.job, self.folder, self.plan.criterion
        values = self.plan.methods[trial.method].shown_values(point)
        record = folder.update(trial.name, state="running", worker=self.number, point=point, values=values)
        self._refresh_table()
        log.info(
            f"Trial {self._places[trial.name]} of {len(self._places)}: {trial.name} {show_setting(values)}".strip()
        )
        started, curve = time.perf_counter(), []

        def watch(scores: Scores, must_go_on: bool) -> None:
            curve.append(criterion.merit(scores))
            if should_prune and not must_go_on and should_prune(curve):
                raise _Pruned

        def end(**changes: Unpack[TrialState]) -> None:
            changes["seconds"] = round(record.get("seconds", 0) + time.perf_counter() - started, 2)
            changes["curve"] = curve
            folder.update(trial.name, **changes)

        run = folder.run(trial.name)
        had_started = run.has_started()
        try:
            config = self.plan.config(trial, point)
            scores = job.objective.train(config, job.data, run, job.devices, watch)
        except _Pruned:
            end(state="pruned")
            self._leaders.discard([trial])
            log.info(f"{trial.name} was pruned after {len(curve)} validations.")
        except Exception as error:
            # Its settings were accepted once, so a refusal to resume is about its files.
            cannot_resume = had_started and isinstance(error, UserError)
            fault = str(error) if cannot_resume else fault_of(error)
            if fault:
                with contextlib.suppress(OSError):  # Else the next launch finds it running, which is as good.
                    end(state="interrupted")
                raise stop_for(fault, trial.name) from error
            is_ours = isinstance(error, UserError | TrainingError)
            message = str(error) if is_ours else f"{type(error).__name__}: {error}"
            end(state="failed", error=without_folders(message.strip().partition("\n")[0])[:500])
            details = folder.logs / f"{trial.name}.error.txt"
            write_atomically(details, without_folders(traceback.format_exc()))
            log.warning(f"{trial.name} failed, and the sweep goes on: {message} (see {details})")
        except KeyboardInterrupt:
            end(state="interrupted")
            raise
        else:
            end(state="finished", scores=scores)
            score = format_number(scores.get(criterion.name))
            log.info(f"{trial.name} finished with validation {criterion.name} {score}.")

    def _refresh_table(self) -> None:
        if (started := time.perf_counter()) >= self._table_due:
            # Waiting for a busy disk or processor says nothing of the table's size.
            used = time.thread_time()
            self.folder.write_table()
            self._table_due = started + (time.thread_time() - used) / TABLE_TIME_SHARE


def work(job: Job, number: int) -> None:
    Worker(job, number).work()

"""`sweep`: checks a study, prepares what its trials share, and starts or resumes its workers."""

import contextlib
import logging
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vcc_jax.configuration.keys import differences, show_value, to_plain
from vcc_jax.errors import Interrupted, TrainingError, UserError
from vcc_jax.sweeps import slurm as cluster
from vcc_jax.sweeps.conclusion import conclude
from vcc_jax.sweeps.folder import ENDED, Folder, Record, count_states
from vcc_jax.sweeps.objective import Training
from vcc_jax.sweeps.placement import MAX_WORKERS, share_out
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.processes import STOPPED, Processes
from vcc_jax.sweeps.results import SweepResults, read_sweep
from vcc_jax.sweeps.study import StudySource
from vcc_jax.sweeps.worker import Job, work

log = logging.getLogger(__name__)


def list_trials(
    study: StudySource,
    *,
    overrides: Mapping[str, Any] | None = None,
    small: bool = False,
    seeds: int | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """The trials that `sweep` would run, once their configs have been checked."""
    plan = Plan(Request(study, overrides or {}, small, seeds, only, skip))
    for _ in plan.known_configs():
        pass
    return plan.listing()


def sweep(
    study: StudySource,
    *,
    data: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    small: bool = False,
    seeds: int | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    workers: int | None = None,
    devices: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    wait: bool = True,
    retry_failed: bool = False,
    keep_checkpoints: bool = False,
    objective: Training | None = None,
) -> SweepResults:
    """Runs a study into the folder `out`, or resumes the sweep that is there.

    `study` is a shipped study's name, a Python file or a Study. `devices` counts each worker's, and
    `workers=0` runs the trials in this process. `slurm` holds sbatch options, and may be empty.
    """
    if workers is not None and not (slurm is not None) <= workers <= MAX_WORKERS:
        raise UserError(f"--workers must be from {int(slurm is not None)} to {MAX_WORKERS}.")
    if devices is not None and devices < 1:
        raise UserError("--devices must be at least 1.")
    if not wait and slurm is None:
        raise UserError("--no-wait needs --slurm.")
    request = Request(study, dict(overrides or {}), small, seeds, tuple(only), tuple(skip))
    plan, folder = Plan(request), Folder(out)
    job = Job(
        request,
        Path(data).absolute(),
        folder.path.absolute(),
        devices,
        keep_checkpoints,
        objective or Training(),
    )
    settings = None if slurm is None else cluster.parameters(slurm)
    configs = list(plan.known_configs())
    with folder.launching():
        earlier = folder.earlier_info()
        _refuse_changes(folder, earlier.get("definitions", {}), plan.definitions(), "")
        if (name := earlier.get("slurm_job")) and cluster.is_queued(name):
            if settings is None or plan.listing() != earlier["trials"]:
                raise UserError(
                    f"{folder.path} has jobs in Slurm's queue. `scancel --name {name}` ends them."
                )
        else:
            name = None if settings is None else f"vcc-sweep-{uuid.uuid4().hex[:8]}"
            _record(plan, folder, earlier, job.objective.prepare(configs, Path(data)) | {"slurm_job": name})
            left = _reopen(folder, retry_failed)
            if name and settings is not None:
                cluster.submit(job, name, min(left, workers or cluster.DEFAULT_WORKERS), settings)
            else:
                _run_here(job, workers, left)
    if name and wait:
        cluster.follow(folder, name)
        if not folder.results_file.exists():
            if (refusal := folder.refusal_file(0)).exists():
                raise UserError(refusal.read_text(encoding="utf-8"))
            raise TrainingError(
                f"The jobs ended before the sweep did: see {folder.logs}. The same command resumes."
            )
    return read_sweep(folder.path)


def _refuse_changes(folder: Folder, old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> None:
    """A method may be added or left out, and a search may grow. Nothing else may change once trials have run."""
    if not folder.states.exists():
        return
    for name in old.keys() & new.keys():
        changes = differences(old[name], new[name])
        if 0 < (old[name].get("budget") or 0) < (new[name].get("budget") or 0):
            del changes["budget"]
        if changes:
            listed = "; ".join(
                f"{prefix}{key} differ"
                if prefix
                else f"{key} was {show_value(before)} and is now {show_value(after)}"
                for key, (before, after) in list(changes.items())[:8]
            )
            raise UserError(f"{folder.path} holds another sweep: for {name}, {listed}. Choose another --out.")


def _record(plan: Plan, folder: Folder, earlier: dict[str, Any], prepared: dict[str, Any]) -> None:
    _refuse_changes(folder, earlier.get("fingerprints", {}), prepared["fingerprints"], "the data's ")
    study, request = plan.study, plan.request
    about: dict[str, Any] = {"name": study.name, "description": study.description, "metric": study.metric}
    about |= {"small": request.small, "overrides": to_plain(request.overrides)}
    fixed = {"definitions": plan.definitions(), "fingerprints": prepared["fingerprints"]}
    kept = {key: (earlier.get(key, {}) if folder.states.exists() else {}) | own for key, own in fixed.items()}
    folder.write_info(about | prepared | kept | {"trials": plan.listing()})


def _reopen(folder: Folder, retry_failed: bool) -> int:
    """Clears what an earlier launch left half done, and counts the trials to run."""
    shutil.rmtree(folder.claims, ignore_errors=True)
    folder.claims.mkdir(exist_ok=True)
    for row in folder.rows():
        if row["state"] == "running":
            folder.update(row["name"], state="interrupted")
        elif retry_failed and row["state"] in ("failed", "skipped"):
            folder.update(row["name"], state="waiting", error=None, crashes=0)
    for path in folder.results_files():  # They may be of fewer trials.
        path.unlink(missing_ok=True)
    rows: list[Record] = folder.write_table()
    log.info(f"{folder.info['name']} has {len(rows):,} trials: {count_states(rows)}.")
    return sum(row["state"] not in ENDED for row in rows)


def _run_here(job: Job, workers: int | None, left: int) -> None:
    with _stopping_on_sigterm():
        if workers == 0:
            work(job, 0)
            conclude(job)
            return
        places = share_out(workers, job.devices)
        if is_shared := min(len(places), left) > 1:
            log.info(f"Starting {len(places[:left])} workers. Their logs are in {Folder(job.out).logs}.")
            Processes(job, dict(enumerate(places[:left])), works=True, concludes=False).run()
        Processes(job, {0: share_out(1, job.devices)[0]}, works=not is_shared, concludes=True).run()


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(number: int, _: Any) -> None:
        raise Interrupted(STOPPED, number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

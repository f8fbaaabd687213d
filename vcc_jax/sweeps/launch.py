"""`sweep`: checks a study, prepares what its trials share, and starts or resumes its workers."""

import contextlib
import dataclasses
import logging
import signal
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import vcc_jax
from vcc_jax.errors import Interrupted, TrainingError, UserError
from vcc_jax.files import local_path
from vcc_jax.records.sources import Data, data_folder
from vcc_jax.sweeps import resuming
from vcc_jax.sweeps import slurm as cluster
from vcc_jax.sweeps.faults import stopping_on_faults
from vcc_jax.sweeps.finalize import finalize
from vcc_jax.sweeps.local import MAX_WORKERS, STOPPED, Processes, share_out, visible_gpus
from vcc_jax.sweeps.objective import Training
from vcc_jax.sweeps.plan import Plan, Request
from vcc_jax.sweeps.results import SweepResults, read_sweep
from vcc_jax.sweeps.store import Folder, ListedTrial
from vcc_jax.sweeps.study import StudySource, obstacles
from vcc_jax.sweeps.worker import Job, Packing, check_pack, work
from vcc_jax.user_code.bundle import Bundle

log = logging.getLogger(__name__)


def list_trials(
    study: StudySource,
    *,
    overrides: Mapping[str, object] | None = None,
    small: bool = False,
    seeds: int | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    published: str | None = None,
) -> list[ListedTrial]:
    """The trials that `sweep` would run, once their configs have been checked."""
    plan = Plan(Request(study, overrides or {}, small, seeds, only, skip, published))
    for _ in plan.known_configs():
        pass
    return plan.listing()


def sweep(
    study: StudySource,
    *,
    data: Data,
    out: str | Path,
    overrides: Mapping[str, object] | None = None,
    small: bool = False,
    seeds: int | None = None,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    published: str | None = None,
    workers: int | None = None,
    devices: int | None = None,
    pack: int | None = None,
    slurm: Mapping[str, object] | None = None,
    wait: bool = True,
    retry_failed: bool = False,
    give_up: Sequence[str] = (),
    keep_checkpoints: bool = False,
    objective: Training | None = None,
) -> SweepResults:
    """Runs a study into the folder `out`, or resumes the sweep that is there.

    `study` is a shipped study's name, a Python file or a Study. `devices` counts each worker's, and
    `workers=0` runs the trials in this process. `slurm` holds sbatch options, and may be empty.
    `pack` is the most trials that train in one step; by default, as many as pay and fit.
    `give_up` names interrupted trials to go on without. `keep_checkpoints` holds for later launches too.
    `published` names the data set, such as "SIIM-ACR", whose published figures stand beside the results.
    """
    fewest = 0 if slurm is None else 1
    if workers is not None and not fewest <= workers <= MAX_WORKERS:
        raise UserError(f"--workers must be from {fewest} to {MAX_WORKERS}.")
    if devices is not None and devices < 1:
        raise UserError("--devices must be at least 1.")
    check_pack(pack)
    if not wait and slurm is None:
        raise UserError("--no-wait needs --slurm.")
    request = Request(study, dict(overrides or {}), small, seeds, tuple(only), tuple(skip), published)
    folder, objective = Folder(local_path(out)), objective or Training()
    if folder.record_file.is_file():
        stored = {
            stem: own.config["matmul_precision"]
            for stem, own in Folder(folder.path).record.definitions.items()
        }
        request = dataclasses.replace(request, stored_precisions=stored)
    plan = Plan(request)
    configs = list(plan.known_configs())
    data = data_folder(data, configs[0][1].data)  # Workers are other processes.
    if left_out := _left_out(plan, data):
        request = dataclasses.replace(request, left_out=left_out)
        plan = Plan(request)
        configs = list(plan.known_configs())
    # Starting JAX here would take the memory of the GPUs, which are the workers'.
    is_traced = workers == 0 or not visible_gpus()
    job = Job(
        Bundle.installed(),
        request,
        plan.code(),
        data.absolute(),
        folder.path.absolute(),
        devices,
        objective,
        is_traced,
    )
    settings = None if slurm is None else cluster.parameters(slurm)
    with stopping_on_faults(), folder.launching():
        if earlier := folder.earlier_record():
            resuming.refuse_changed_methods(plan, folder, earlier, objective)
        name = earlier.slurm_job if earlier else None
        if earlier and name and cluster.is_queued(name):
            asks_more = give_up or (keep_checkpoints and not earlier.keep_checkpoints)
            is_same = plan.listing() == earlier.trials and plan.published == earlier.published_set
            if settings is None or asks_more or not is_same:
                raise UserError(
                    f"{folder.path} has jobs in Slurm's queue. `scancel --name {name}` ends them."
                )
        else:
            name = None if settings is None else f"vcc-sweep-{uuid.uuid4().hex[:8]}"
            if job.is_traced:
                if workers == 0:
                    objective.start(devices)  # Virtual devices must be made before JAX starts.
                objective.trace(configs, data, plan.criterion.name)
            inputs = objective.prepare(configs, data)
            resuming.write_record(
                plan, folder, earlier, inputs, slurm_job=name, keep_checkpoints=keep_checkpoints
            )
            objective.bring_up_to_date(resuming.outdated_runs(plan, folder), data)
            left = resuming.reopen(folder, retry_failed, give_up)
            usual = len(share_out(workers, devices)) if settings is None else cluster.DEFAULT_WORKERS
            count = max(1, min(left, usual if workers is None else workers))
            packing = Packing.of(pack if objective.packs else 1, left, count)
            job = dataclasses.replace(job, packing=packing, workers=count)
            if name and settings is not None:
                cluster.submit(job, name, min(left, count), settings)
            else:
                _run_here(job, workers, left)
    if name and wait:
        cluster.follow(folder, name)
        if not folder.results_file.exists():
            if refusals := folder.refusal_files():
                raise UserError(refusals[0].read_text(encoding="utf-8"))
            raise TrainingError(
                f"The jobs ended before the sweep did: see {folder.logs}. The same command resumes."
            )
    return read_sweep(folder.path)


def _left_out(plan: Plan, data: Path) -> dict[str, str]:
    """The data is opened as the study's first method reads it, under no condition."""
    if not (questions := obstacles(plan.study, plan.arms)):
        return {}
    dataset = vcc_jax.open_dataset(data, plan.plain_config().data)
    left_out = {name: reason for name, obstacle in questions.items() if (reason := obstacle(dataset))}
    for name, reason in left_out.items():
        log.info(f"Leaving out {name!r}: {reason}.")
    return left_out


def _run_here(job: Job, workers: int | None, left: int) -> None:
    with _stopping_on_sigterm():
        if workers == 0:
            work(job, 0)
            finalize(job)
            return
        places = share_out(workers, job.devices)[:left]
        is_shared = len(places) > 1
        if is_shared:
            log.info(f"Starting {len(places)} workers. Their logs are in {Folder(job.out).logs}.")
            Processes(job, dict(enumerate(places)), works=True, concludes=False).run()
        Processes(job, {0: share_out(1, job.devices)[0]}, works=not is_shared, concludes=True).run()


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        raise Interrupted(STOPPED, number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

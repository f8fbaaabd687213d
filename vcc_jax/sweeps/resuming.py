"""Launching into a folder that holds a sweep: what may have changed, and which trials are open again."""

import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence

from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError, choose
from vcc_jax.runs.formats import FORMAT_VERSION
from vcc_jax.runs.identity import changed_data
from vcc_jax.runs.run import Run
from vcc_jax.sweeps.faults import was_machine_fault
from vcc_jax.sweeps.objective import Inputs, Training
from vcc_jax.sweeps.plan import Plan
from vcc_jax.sweeps.results import Outcome
from vcc_jax.sweeps.store import ENDED, Folder, SweepRecord, Trial, TrialState, count_states, portable
from vcc_jax.training.monitor import Monitor

log = logging.getLogger(__name__)

MAX_CHANGES_SHOWN = 8


def _refuse(folder: Folder, method: str, changes: Sequence[str]) -> None:
    if changes:
        listed = "; ".join(changes[:MAX_CHANGES_SHOWN])
        raise UserError(f"{folder.path} holds another sweep: for {method}, {listed}. Choose another --out.")


def refuse_changed_methods(plan: Plan, folder: Folder, earlier: SweepRecord, objective: Training) -> None:
    """A method may be added or left out, and a search may grow. Nothing else may change once trials have run."""
    for name, definition in plan.definitions().items():
        if name in earlier.definitions and folder.states.exists():
            _refuse(folder, name, earlier.definitions[name].changes_to(definition))
    for trial, state in _trials_covering_code(plan, folder):
        config = plan.config(trial, state["point"])
        _refuse(folder, trial.name, objective.changes(config, folder.run(trial.name)))


def _started_trials(plan: Plan, folder: Folder) -> Iterator[tuple[Trial, TrialState]]:
    for trial in itertools.chain.from_iterable(plan.settings()):
        state = folder.state(trial.name)
        if "point" in state and folder.run(trial.name).has_started():
            yield trial, state


def outdated_runs(plan: Plan, folder: Folder) -> Iterator[tuple[Config, Run]]:
    """The runs of an earlier format, with their configs."""
    for trial, state in _started_trials(plan, folder):
        if (run := folder.run(trial.name)).record.format_version < FORMAT_VERSION:
            yield plan.config(trial, state["point"]), run


def _trials_covering_code(plan: Plan, folder: Folder) -> Iterator[tuple[Trial, TrialState]]:
    """Trials whose runs, between them, know all the code that has been trained with."""
    covered: set[tuple[str, str]] = set()
    for trial, state in _started_trials(plan, folder):
        method, point = plan.methods[trial.method], state["point"]
        values = method.values(point)
        options = {(trial.method, "")}
        for keys, place in point.items():
            if not isinstance(values[keys.split("+")[0]], int | float):  # A number holds no code.
                options.add((trial.method, f"{keys}={place}"))
        if not options <= covered:
            covered |= options
            yield trial, state


def _refuse_changed_inputs(folder: Folder, earlier: SweepRecord, inputs: Inputs) -> None:
    for name, fingerprint in inputs.fingerprints.items():
        _refuse(folder, name, changed_data(earlier.fingerprints.get(name, fingerprint), fingerprint))
    for name, hashes in inputs.weights.items():
        if earlier.weights.get(name, hashes) != hashes:
            _refuse(folder, name, ["the pretrained weights differ"])


def write_record(
    plan: Plan,
    folder: Folder,
    earlier: SweepRecord | None,
    inputs: Inputs,
    *,
    slurm_job: str | None,
    keep_checkpoints: bool,
) -> None:
    record = SweepRecord(
        name=plan.study.name,
        description=plan.study.description,
        metric=plan.criterion.name,
        higher_is_better=plan.criterion.higher_is_better,
        baseline=plan.study.baseline,
        small=plan.request.small,
        overrides=portable(plan.request.overrides),
        trials=plan.listing(),
        definitions=plan.definitions(),
        fingerprints=inputs.fingerprints,
        weights=inputs.weights,
        published_set=plan.published,
        slurm_job=slurm_job,
        keep_checkpoints=keep_checkpoints or bool(earlier and earlier.keep_checkpoints),
    )
    if earlier and folder.states.exists():
        _refuse_changed_inputs(folder, earlier, inputs)
        record = dataclasses.replace(
            record,
            definitions=earlier.definitions | record.definitions,
            fingerprints=earlier.fingerprints | record.fingerprints,
            weights=earlier.weights | record.weights,
        )
        if earlier.format_version == 1:
            _migrate_states(folder)
            if _has_kept_checkpoints(folder, earlier.criterion):
                record = dataclasses.replace(record, keep_checkpoints=True)
    folder.write_record(record)


def _trial_names(folder: Folder) -> list[str]:
    """Also those of methods that the latest launch left out."""
    return sorted(path.stem for path in folder.states.glob("*.json"))


def _setting_of(trial: str) -> str:
    return trial.rpartition("-seed")[0]


def _migrate_states(folder: Folder) -> None:
    """Rewrites format 1's states without paths, and reopens the trials that the machine made fail."""
    states = {name: folder.update(name) for name in _trial_names(folder)}
    failed = [name for name, own in states.items() if own["state"] == "failed"]
    unlucky = [name for name in failed if was_machine_fault(states[name]["error"] or "")]
    settings = set(map(_setting_of, unlucky))
    skipped = [
        name for name, own in states.items() if own["state"] == "skipped" and _setting_of(name) in settings
    ]
    for name in (*skipped, *unlucky):
        folder.update(name, state="waiting", error=None, crashes=0)


def _has_kept_checkpoints(folder: Folder, criterion: Monitor) -> bool:
    """Format 1 does not record --keep-checkpoints, but only with it does a beaten setting have checkpoints."""
    settings: dict[str, list[Trial]] = {}
    for name in _trial_names(folder):
        stem, _, number = _setting_of(name).partition("-")
        settings.setdefault(_setting_of(name), []).append(Trial(name, stem, int(number or 0), 0, None))
    outcomes = [outcome for trials in settings.values() if (outcome := Outcome.read(folder, trials))]
    outcomes.sort(key=lambda outcome: outcome.rank(criterion))
    best = {outcome.trials[0].method: outcome for outcome in outcomes}
    beaten = [trial.name for own in outcomes if own is not best[own.trials[0].method] for trial in own.trials]
    pruned = [name for name in _trial_names(folder) if folder.state(name)["state"] == "pruned"]
    return any(folder.run(name).checkpoints.exists() for name in (*beaten, *pruned))


def reopen(folder: Folder, retry_failed: bool, give_up: Iterable[str]) -> int:
    """Clears what an earlier launch left half done, and counts the trials to run."""
    shutil.rmtree(folder.claims, ignore_errors=True)
    folder.claims.mkdir(exist_ok=True)
    for path in folder.refusal_files():
        path.unlink()
    for row in folder.rows():
        if row["state"] == "running":
            folder.update(row["name"], state="interrupted")
        elif retry_failed and row["state"] in ("failed", "skipped"):
            folder.update(row["name"], state="waiting", error=None, crashes=0)
    for name in give_up:
        _give_up(folder, name)
    for path in folder.results_files():  # They may be of fewer trials.
        path.unlink(missing_ok=True)
    rows = folder.write_table()
    counts = count_states(row["state"] for row in rows)
    log.info(f"{folder.record.name} has {len(rows):,} trials: {counts}.")
    return sum(row["state"] not in ENDED for row in rows)


def _give_up(folder: Folder, name: str) -> None:
    """The setting can then not be ranked, so its other seeds and folds are skipped."""
    rows = {row["name"]: row for row in folder.rows()}
    given_up = choose(rows, name, "trial")
    if given_up["state"] == "failed":
        return
    if "point" not in given_up or given_up["state"] in ENDED:
        raise UserError(f"--give-up is for a trial that was interrupted, and {name} is {given_up['state']}.")
    for other, row in rows.items():
        if other != name and _setting_of(other) == _setting_of(name) and row["state"] not in ENDED:
            folder.update(other, state="skipped", values=given_up["values"])
    folder.update(name, state="failed", error="It was given up with --give-up.")

"""`train`: checks everything that can be checked, then starts or resumes a run."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.inputs import summarise
from vcc_jax.configuration.schema import Config
from vcc_jax.records.dataset import Dataset
from vcc_jax.records.sources import Data, Opened, data_folder
from vcc_jax.resolution.loading import ConfigSource, load_config
from vcc_jax.runs.code import code_of
from vcc_jax.runs.identity import changed_data, settings_of
from vcc_jax.runs.record import Weights
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoint_metadata import CheckpointMetadata
from vcc_jax.runtime.checkpoints import CheckpointDir
from vcc_jax.runtime.devices import Devices, select_devices
from vcc_jax.runtime.hosts import refuse_idle_nodes
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.run_files import read_summary, refuse_foreign_files
from vcc_jax.training import resuming
from vcc_jax.training.data import TrainData, prepare
from vcc_jax.training.packing.driver import train_together
from vcc_jax.training.packing.keys import batches_key
from vcc_jax.training.preflight import (
    check_config,
    check_options,
    check_options_on_data,
    check_own_code,
    check_stages,
    require_attention,
)
from vcc_jax.training.required_inputs import require_gaze_for_terms
from vcc_jax.training.schedule import Schedule
from vcc_jax.training.start import fetch_weights, starting_variables
from vcc_jax.training.trainer import OnValidation, Trainer
from vcc_jax.weights.pretrained import Part

log = logging.getLogger(__name__)


class SharedInputs:
    def __init__(self, data: Data) -> None:
        self.data = data
        self._datasets: dict[str, Dataset] = {}
        self._summaries: dict[Hashable, DatasetStats] = {}
        self._starts: dict[Hashable, tuple[Variables, tuple[Weights, ...]]] = {}

    def prepared(self, config: Config, folder: Path) -> TrainData:
        """`folder` is where the data lies."""
        source = self._datasets.get(repr(config.data), self.data if isinstance(self.data, Opened) else folder)
        prepared = prepare(config, source)
        self._datasets[repr(config.data)] = prepared.dataset
        return prepared

    def summary(self, prepared: TrainData) -> DatasetStats:
        if (key := batches_key(prepared.config)) not in self._summaries:
            self._summaries[key] = summarise(prepared.examples.dataset)
        return self._summaries[key]

    def starting_variables(
        self, prepared: TrainData, weights: Run | list[Part]
    ) -> tuple[Variables, tuple[Weights, ...]]:
        config, method, classes = prepared.config, prepared.method, prepared.dataset.classes
        # A model of the user's may start a weight from one of its traced numbers.
        is_ours = type(method.model).__module__.startswith("vcc_jax.")
        key = method.split_traced()[0] if is_ours else method, config.seed, config.pretrained, classes
        if key not in self._starts:
            self._starts[key] = starting_variables(method, config.seed, weights, classes)
        return self._starts[key]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One run of a pack."""

    config: Config
    run: Run
    on_validation: OnValidation | None
    on_end: Callable[
        [Exception | None], None
    ]  # Called once it is saved and unlocked, with any error of its own.


def train(
    config: ConfigSource,
    *,
    data: Data,
    out: str | Path,
    overrides: Mapping[str, object] | None = None,
    devices: int | None = None,
    on_validation: OnValidation | None = None,
) -> Run:
    """Trains into the folder `out`, or resumes the run that is there.

    `config` is a preset's name, a Python file or a ConfigDict. `data` is a folder, arrays with a table, or
    what `open_dataset` returns. `devices` counts this process's devices.
    `on_validation` is called with the step and the scores of each validation.
    """

    def raise_any(error: Exception | None) -> None:
        if error:
            raise error

    config, run = load_config(config, overrides), Run(Path(out))
    refuse_idle_nodes(devices)
    train_pack([Entry(config, run, on_validation, raise_any)], data, devices)
    return run


def train_pack(entries: Sequence[Entry], data: Data, devices: int | None = None) -> None:
    """Trains or resumes runs, in one step where they can share it. An error that is no one run's is raised."""
    chosen, inputs = select_devices(devices), SharedInputs(data)
    stacks = {entry: contextlib.ExitStack() for entry in entries}
    trainees: dict[Trainer, Entry] = {}

    def end(entry: Entry, error: Exception | None) -> None:
        try:
            stacks[entry].close()
        except Exception as failed_save:
            error = failed_save
        entry.on_end(error)

    with contextlib.ExitStack() as everything:
        for entry, stack in stacks.items():
            everything.enter_context(stack)
            try:
                trainee = _launch(entry, inputs, chosen, stack)
            except Exception as error:
                end(entry, error)
                continue
            if trainee is None:
                end(entry, None)
            else:
                trainees[trainee] = entry
        del inputs  # It holds the starting weights.
        train_together(list(trainees), lambda trainee, error: end(trainees[trainee], error))
    hosts.wait_for_all()  # Until the writer has saved.


def _launch(
    entry: Entry, inputs: SharedInputs, devices: Devices, stack: contextlib.ExitStack
) -> Trainer | None:
    """None if the run has finished. `stack` is given what must be closed when it ends."""
    # What needs no data comes first, since building the data can take minutes.
    config, run = entry.config, entry.run
    outline = check_config(config)
    check_options(config)
    if hosts.is_writer():
        stack.enter_context(run.writing())
    refuse_foreign_files(run)
    started = run.has_started()
    if started:
        config = resuming.with_stored_defaults(run, config)
        resuming.refuse_changes(run, resuming.changes(run, config))
    folder = data_folder(inputs.data, config.data)
    check_own_code(config, folder)
    saved = CheckpointDir(run.latest).notes() or CheckpointMetadata(step=0)
    weights = [] if saved.step else fetch_weights(outline, config.pretrained)
    parent = weights if isinstance(weights, Run) else None

    prepared = inputs.prepared(config, folder)
    hosts.require_agreement(
        {
            "the saved step": saved.step,
            "the saved weights": saved.checksum,
            "the config": settings_of(config.written),
            "your own code": code_of(config),
            "the data": prepared.fingerprints,
        }
    )
    course = resuming.ResumePoint(prepared.plan, saved.step)
    if started:
        resuming.refuse_changes(run, changed_data(run.record.data or {}, prepared.fingerprints))
        if resuming.is_finished(run, course):
            if hosts.is_writer():
                resuming.bring_up_to_date(run, prepared.dataset.cases, parent)
            log.info(f"{run} has already trained for {run.early_stop() or course.plan.steps} steps.")
            return None
        course = resuming.continued(run, course)

    plan = course.plan
    summary = (read_summary(run) if started else None) or inputs.summary(prepared)
    _check_training(prepared, plan, summary)
    if saved.step:
        variables, loaded = None, run.record.pretrained
        origin = f"resuming at step {saved.step}"
    else:
        variables, loaded = inputs.starting_variables(prepared, weights)
        origin = f"from {loaded[0].source if loaded else 'random weights'}"

    # It also makes every process look at the folder before it changes.
    hosts.require_agreement({"the pretrained weights": [one.sha256 for one in loaded]})
    if hosts.is_writer():
        resuming.write_launch(run, prepared, course, summary, loaded, parent)
    size = f"{plan.cases:,} cases for {plan.steps:,} step{'s' * (plan.steps != 1)}"
    log.info(f"Training {config.name} on {size} on {devices.describe()}, {origin}.")
    trainee = Trainer(run, prepared, plan, summary, devices, variables, entry.on_validation)
    trainee.open(stack)
    return trainee


def _check_training(prepared: TrainData, plan: Schedule, summary: DatasetStats) -> None:
    """The checks that trace the model."""
    check_options_on_data(prepared)
    require_attention(prepared, prepared.criterion.name, "train.select")
    check_stages(plan, prepared.method)
    require_gaze_for_terms(
        prepared.config,
        prepared.method,
        has_gaze=bool(summary.mean_map.any()),
        has_fixations=bool(summary.fixation_count_mean),
        has_masks=any(case.mask is not None for case in prepared.subset.cases if case.split == "train"),
    )

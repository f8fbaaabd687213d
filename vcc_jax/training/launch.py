"""`train`: checks everything that can be checked, then starts or resumes a run."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.loading import summarise
from vcc_jax.configuration.schema import Config
from vcc_jax.records.sources import Data, Opened, data_folder
from vcc_jax.resolution.loading import ConfigSource, load_config
from vcc_jax.runs.identity import changed_data
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.devices import Devices, select_devices
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.run_files import read_summary, refuse_foreign_files
from vcc_jax.training import record, resuming
from vcc_jax.training.checks import check_config, check_own_code, check_stages
from vcc_jax.training.gaze_terms import require_gaze_for_terms
from vcc_jax.training.loop import OnValidation, Trainer
from vcc_jax.training.options import check_options, check_options_on_data, require_attention
from vcc_jax.training.plan import Plan
from vcc_jax.training.preparation import Prepared, prepare
from vcc_jax.training.start import fetch_weights, starting_variables

log = logging.getLogger(__name__)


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
    config, run = load_config(config, overrides), Run(Path(out))
    chosen = select_devices(devices)
    outline = check_config(config)
    check_options(config)
    with run.writing() if hosts.is_writer() else contextlib.nullcontext():
        _launch(config, outline, data, run, chosen, on_validation)
    return run


def _launch(
    config: Config,
    outline: Method,
    data: Data,
    run: Run,
    devices: Devices,
    on_validation: OnValidation | None,
) -> None:
    # What needs no data comes first, since building the data can take minutes.
    refuse_foreign_files(run)
    started = run.has_started()
    if started:
        resuming.refuse_changes(run, record.changes(run, config))
    folder = data_folder(data, config.data)
    check_own_code(config, folder)
    saved_step = Slot(run.latest).step()
    weights = [] if saved_step else fetch_weights(outline, config.pretrained)
    parent = weights if isinstance(weights, Run) else None

    prepared = prepare(config, data if isinstance(data, Opened) else folder)
    course = resuming.Course(prepared.plan, saved_step)
    if started:
        resuming.refuse_changes(run, changed_data(run.record.data or {}, prepared.fingerprints))
        if resuming.is_finished(run, course):
            if hosts.is_writer():
                record.bring_up_to_date(run, prepared.dataset.cases, parent)
            log.info(f"{run} has already trained for {run.early_stop() or course.plan.steps} steps.")
            return
        course = resuming.continued(run, course)

    plan = course.plan
    summary = (read_summary(run) if started else None) or summarise(prepared.examples.dataset)
    _check_training(prepared, plan, summary)
    if saved_step:
        variables, loaded = None, run.record.pretrained
        origin = f"resuming at step {saved_step}"
    else:
        variables, loaded = starting_variables(
            prepared.method, config.seed, weights, prepared.dataset.classes
        )
        origin = f"from {loaded[0].source if loaded else 'random weights'}"

    hosts.wait_for_all()  # Every process has looked at the folder before it changes.
    if hosts.is_writer():
        record.write_launch(run, prepared, course, summary, loaded, parent)
    size = f"{plan.cases:,} cases for {plan.steps:,} steps"
    log.info(f"Training {config.name} on {size} on {devices.describe()}, {origin}.")
    Trainer(run, prepared, plan, summary, devices, on_validation).train(variables)


def _check_training(prepared: Prepared, plan: Plan, summary: Summary) -> None:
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

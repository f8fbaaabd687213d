"""`train`: checks everything that can be checked, then starts or resumes a run."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vcc_jax.batches.loading import CaseExamples, columns_fingerprint, find_categories, summarise
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.losses.registry import bind_term
from vcc_jax.records.appearance import describe_appearance
from vcc_jax.records.dataset import Dataset, open_dataset
from vcc_jax.records.gaze_controls import control_gaze
from vcc_jax.resolution.loading import ConfigSource, get_config
from vcc_jax.runs.code import keep_code
from vcc_jax.runs.identity import changed_data
from vcc_jax.runs.record import Extension
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import record_seen
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.devices import Devices, select_devices
from vcc_jax.runtime.method import Method
from vcc_jax.tables import column_key
from vcc_jax.training import record, resuming
from vcc_jax.training.gaze_terms import require_gaze_for_terms
from vcc_jax.training.loop import OnValidation, Trainer
from vcc_jax.training.optimizers import build_optimizer
from vcc_jax.training.plan import Plan, total_steps
from vcc_jax.training.stages import check_stage_fields, check_stages
from vcc_jax.training.start import fetch_weights, starting_variables

log = logging.getLogger(__name__)


def train(
    config: ConfigSource,
    *,
    data: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    devices: int | None = None,
    on_validation: OnValidation | None = None,
) -> Run:
    """Trains into the folder `out`, or resumes the run that is there.

    `config` is a preset's name, a Python file or a ConfigDict. `devices` counts this process's devices.
    """
    config, run = get_config(config, overrides), Run(Path(out))
    chosen = select_devices(devices)
    check_method(config)
    with run.writing() if hosts.is_writer() else contextlib.nullcontext():
        _launch(config, local_path(data), run, chosen, on_validation)
    return run


def check_method(config: ConfigDict) -> Method:
    """Refuses unknown names and options before any data is read. The method that it returns has two classes."""
    if config.train.batch_size % (config.train.microbatch_size or 1):
        raise UserError("train.microbatch_size must divide train.batch_size.")
    for name, entry in config.loss.items():
        bind_term(name, entry.to_dict())
    plan = Plan(config, cases=10**6, first_steps=10**6)
    for stage in plan.stages():
        build_optimizer(config.train.optimizer, plan.numbers(stage, stage.start)["optimizer"])
    method = Method.from_config(config, classes=2)
    check_stage_fields(config, method)
    if config.train.gaze_share < 1 and method.needs_gaze():
        raise UserError("This method needs every case's gaze, so train.gaze_share must be 1.")
    return method


def _check_cases(dataset: Dataset, method: Method, data: Path) -> None:
    for split in ("train", "validation"):
        if not len(dataset.indices(split)):
            raise UserError(f"{data} has too few cases: its {split} split is empty.")
    used = [case for case in dataset.cases if case.split != "test"]
    method.require_gaze([case.id for case in used if not case.has_gaze])
    if len({case.label for case in used if case.split == "validation"}) < 2:
        log.info("The validation split has one class and so no AUC: the latest weights are kept as the best.")


def _launch(
    config: ConfigDict, data: Path, run: Run, devices: Devices, on_validation: OnValidation | None
) -> None:
    resuming.refuse_foreign_files(run)
    started = run.has_started()
    if started:
        resuming.refuse_changes(run, record.changes(run, config))
    saved_step = (Slot(run.latest).notes() or {"step": 0})["step"]
    weights = [] if saved_step else fetch_weights(Method.from_config(config, classes=2), config.pretrained)
    parent = weights if isinstance(weights, Run) else None

    dataset = open_dataset(data, config.data)
    fingerprints = dataset.fingerprint | columns_fingerprint(dataset, config.input.columns)
    cases = len(dataset.indices("train"))
    plan = Plan(config, cases, total_steps(config, cases))
    extensions: tuple[Extension, ...] = ()
    if started:
        resuming.refuse_changes(run, changed_data(run.record.data or {}, fingerprints))
        if resuming.is_finished(run, plan.steps, saved_step):
            if hosts.is_writer():
                record.bring_up_to_date(run, dataset.cases, parent)
            log.info(f"{run} has already trained for {plan.steps} steps.")
            return
        plan, extensions = resuming.continued_plan(run, config, cases, saved_step)

    guided = control_gaze(dataset, config.train.gaze, config.train.gaze_share, config.seed)
    categories = find_categories(guided, config.input.columns)
    examples = CaseExamples(guided, Method.from_config(config, classes=2).input, categories)
    domains = int(examples.domains.max()) + 1
    method = Method.from_config(config, len(dataset.classes), domains)
    _check_cases(guided, method, data)
    plan.stages()
    check_stages(config, method)
    summary = (record.read_summary(run) if started else None) or summarise(guided)
    require_gaze_for_terms(
        config, method, has_gaze=bool(summary.mean_map.any()), has_fixations=bool(summary.fixation_count_mean)
    )
    if saved_step:
        variables, loaded = None, run.record.pretrained
        origin = f"resuming at step {saved_step}"
    else:
        variables, loaded = starting_variables(method, config.seed, weights, dataset.classes)
        origin = f"from {loaded[0].source if loaded else 'random weights'}"

    hosts.wait_for_all()  # Every process has looked at the folder before it changes.
    if hosts.is_writer():
        new_record = dataclasses.replace(
            record.describe(config, dataset.classes, dataset.positive),
            pretrained=loaded,
            data=fingerprints,
            bit_depth=dataset.bit_depth,
            appearance=(started and run.record.appearance) or describe_appearance(dataset),
            domains=domains,
            # The words of a patient column are patient ids.
            categories={name: words for name, words in categories.items() if column_key(name) != "patient"},
            first_steps=plan.first_steps,
            steps=plan.steps,
            extensions=extensions,
            checkpointed=saved_step > 0,
        )
        if started:
            record.bring_up_to_date(run, dataset.cases, parent)
            run.write_record(new_record)
        else:
            run.write_record(new_record)
            record_seen(run, dataset.cases, parent)
        record.write_summary(run, summary)
        keep_code(run, config)
    log.info(
        f"Training {config.name} on {cases:,} cases for {plan.steps:,} steps on {devices.describe()}, {origin}."
    )
    trainer = Trainer(run, method, plan, examples, summary, devices, on_validation)
    trainer.train(variables)

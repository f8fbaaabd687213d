"""`train`: checks everything that can be checked, then starts or resumes a run."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vcc_jax.configuration.loading import ConfigSource, get_config
from vcc_jax.data.case_examples import CaseExamples, columns_fingerprint, find_categories, summarise
from vcc_jax.data.dataset import Dataset, open_dataset
from vcc_jax.data.gaze_controls import control_gaze
from vcc_jax.errors import UserError
from vcc_jax.losses.registry import bind_term, resolve
from vcc_jax.runs.run import Run
from vcc_jax.training import hosts, record
from vcc_jax.training.checkpoints import Slot
from vcc_jax.training.devices import Devices, select_devices
from vcc_jax.training.loop import OnValidation, Trainer
from vcc_jax.training.method import Method
from vcc_jax.training.optimizers import build_optimizer
from vcc_jax.training.plan import Plan, total_steps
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
        _launch(config, Path(data), run, chosen, on_validation)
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
        log.warning(
            "Warning: the validation split has one class, so its loss picks the checkpoint instead of its AUC."
        )


def _launch(
    config: ConfigDict, data: Path, run: Run, devices: Devices, on_validation: OnValidation | None
) -> None:
    record.refuse_foreign_files(run)
    started, saved = run.has_started(), Slot(run.latest).notes()
    if started:
        record.refuse_changes(run, record.describe(config, (), None))
    weights = [] if saved else fetch_weights(Method.from_config(config, classes=2), config.pretrained)

    dataset = open_dataset(data, config.data)
    info = record.describe(config, dataset.classes, dataset.positive)
    info["data"] = dataset.fingerprint | columns_fingerprint(dataset, config.input.columns)
    cases = len(dataset.indices("train"))
    plan = Plan(config, cases, run.info.get("first_steps", 0) if started else total_steps(config, cases))
    if started:
        record.refuse_changes(run, info)
        if _is_finished(run, plan, saved["step"] if saved else 0):
            log.info(f"{run} has already trained for {plan.steps} steps.")
            return

    dataset = control_gaze(dataset, config.train.gaze, config.train.gaze_share, config.seed)
    categories = find_categories(dataset, config.input.columns)
    examples = CaseExamples(dataset, Method.from_config(config, classes=2).input, categories)
    domains = int(examples.domains.max()) + 1
    method = Method.from_config(config, len(dataset.classes), domains)
    _check_cases(dataset, method, data)
    plan.stages()
    variables, loaded = (
        (None, run.info["pretrained"])
        if saved
        else starting_variables(method, config.seed, weights, dataset.classes)
    )
    summary = (record.read_summary(run) if started else None) or summarise(dataset)
    for name, entry in config.loss.items():
        if getattr(resolve(entry.function), "needs_fixations", False) and not summary.fixation_count_mean:
            raise UserError(
                f"loss.{name} needs fixations, and training has only heat maps or no gaze at all."
            )

    hosts.wait_for_all()  # Every process has looked at the folder before it changes.
    if hosts.is_writer():
        info |= {"pretrained": loaded, "domains": domains, "categories": categories}
        run.write_info(info | {"first_steps": plan.first_steps, "steps": plan.steps})
        record.write_cases(run, dataset.cases)
        record.write_summary(run, summary)
        record.keep_user_file(run, config)
    origin = (
        f"resuming at step {saved['step']}"
        if saved
        else f"from {loaded[0]['source'] if loaded else 'random weights'}"
    )
    log.info(
        f"Training {config.name} on {cases:,} cases for {plan.steps:,} steps on {devices.describe()}, {origin}."
    )
    trainer = Trainer(run, method, plan, examples, summary, devices, on_validation)
    trainer.train(variables)


def _is_finished(run: Run, plan: Plan, saved_step: int) -> bool:
    if plan.steps < max(saved_step, plan.first_steps):
        raise UserError(
            f"{run} was planned for {max(saved_step, plan.first_steps)} steps, and cannot be cut to {plan.steps} "
            "(train.steps, train.epochs). Choose another --out."
        )
    if run.info.get("pruned"):
        if run.metrics()[-1]["step"] < plan.steps:
            raise UserError(
                f"{run} cannot train further: its latest checkpoint was pruned. Choose another --out."
            )
        return True
    return saved_step == plan.steps

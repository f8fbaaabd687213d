"""What a launch writes into the run folder, and how it differs from the launch before it."""

import dataclasses
from collections.abc import Sequence

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.cases.case import Case
from vcc_jax.configuration.schema import Config
from vcc_jax.records.ood import describe_appearance
from vcc_jax.resolution.loading import load_config
from vcc_jax.runs.code import code_changes, keep_code
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.formats import FORMAT_VERSION
from vcc_jax.runs.identity import LENGTH_KEYS, changed_settings
from vcc_jax.runs.leakage import record_seen
from vcc_jax.runs.record import Weights
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import erase_paths
from vcc_jax.runtime.run_files import describe, write_summary
from vcc_jax.tables import column_key
from vcc_jax.training.data import TrainData
from vcc_jax.training.resuming import ResumePoint


def with_stored_defaults(run: Run, config: Config) -> Config:
    """A run keeps the precision of products that it started with, unless the config names one."""
    if config.matmul_precision != "auto":
        return config
    return load_config(config, {"matmul_precision": run.record.settings.matmul_precision})


def changes(run: Run, config: Config) -> list[str]:
    """How a config and its code differ from the run's, other than in length."""
    settings = changed_settings(run.record.config, config.written, ignoring=LENGTH_KEYS)
    return settings + code_changes(run, config)


def bring_up_to_date(run: Run, cases: Sequence[Case], parent: Run | None = None) -> None:
    """Rewrites a started run's files in today's format, which drops format 1's patient ids and paths."""
    tidy_evaluations(run)
    record_seen(run, cases, parent)
    if run.record.format_version < FORMAT_VERSION:
        erase_paths(run.checkpoints)
        run.write_record(dataclasses.replace(run.record, checkpointed=True))


def write_launch(
    run: Run,
    prepared: TrainData,
    course: ResumePoint,
    summary: DatasetStats,
    pretrained: tuple[Weights, ...],
    parent: Run | None,
) -> None:
    """`parent` is the run whose weights this one starts from."""
    dataset, started = prepared.dataset, run.has_started()
    appearance = run.record.appearance if started else None
    # The words of a patient column are patient ids.
    categories = {name: words for name, words in prepared.categories.items() if column_key(name) != "patient"}
    record = dataclasses.replace(
        describe(prepared.config, dataset.classes, dataset.positive),
        task_kind=dataset.task.kind,
        pretrained=pretrained,
        data=prepared.fingerprints,
        bit_depth=dataset.bit_depth,
        appearance=appearance or describe_appearance(dataset),
        domains=prepared.domains,
        categories=categories,
        first_steps=course.plan.first_steps,
        steps=course.plan.steps,
        extensions=course.extensions,
        checkpointed=course.saved_step > 0,
    )
    if started:
        bring_up_to_date(run, dataset.cases, parent)
        run.write_record(record)
    else:
        run.write_record(record)
        record_seen(run, dataset.cases, parent)
    write_summary(run, summary)
    keep_code(run, prepared.config)

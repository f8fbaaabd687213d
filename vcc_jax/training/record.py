"""What a run stores about itself at its first launch."""

import dataclasses
import importlib.metadata
import io
import platform
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from vcc_jax.batches.batch import Summary
from vcc_jax.cases.case import Case
from vcc_jax.configuration.keys import to_plain
from vcc_jax.files import write_atomically
from vcc_jax.runs.code import code_changes, code_of
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.formats import FORMAT_VERSION, reading
from vcc_jax.runs.identity import LENGTH_KEYS, changed_settings
from vcc_jax.runs.record import RunRecord, stored_form
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import record_seen
from vcc_jax.runtime.orbax_folders import erase_paths

PACKAGES = ("vcc-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "grain", "pillow")


def describe(config: ConfigDict, classes: tuple[str, ...], positive: int | None) -> RunRecord:
    """The part of the record that every run has, trained or imported."""
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    preprocessing = {"image_size": config.data.image_size, "resize": config.data.resize, **config.input}
    return RunRecord(
        config=stored_form(config),
        classes=classes,
        positive=positive,
        preprocessing=to_plain(preprocessing),
        code=code_of(config),
        versions={"python": platform.python_version()} | versions,
    )


def changes(run: Run, config: ConfigDict) -> list[str]:
    """How a config and its code differ from the run's, other than in length."""
    return changed_settings(run.record.config, config, ignoring=LENGTH_KEYS) + code_changes(run, config)


def bring_up_to_date(run: Run, cases: Sequence[Case], parent: Run | None = None) -> None:
    """Rewrites a started run's files in today's format, which drops format 1's patient ids and paths."""
    tidy_evaluations(run)
    record_seen(run, cases, parent)
    if run.record.format_version < FORMAT_VERSION:
        erase_paths(run.checkpoints)
        run.write_record(dataclasses.replace(run.record, checkpointed=True))


def write_summary(run: Run, summary: Summary) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, **dataclasses.asdict(summary))
    write_atomically(run.summary_file, content.getvalue())


def read_summary(run: Run) -> Summary | None:
    """None for imported weights, whose training data is unknown."""
    if run.record.data is None:
        return None
    with reading(run.summary_file), np.load(io.BytesIO(run.summary_file.read_bytes())) as arrays:
        return Summary(**arrays)

"""What a run stores about itself at its first launch."""

import dataclasses
from collections.abc import Sequence

from ml_collections import ConfigDict

from vcc_jax.cases.case import Case
from vcc_jax.runs.code import code_changes
from vcc_jax.runs.evaluations import tidy_evaluations
from vcc_jax.runs.formats import FORMAT_VERSION
from vcc_jax.runs.identity import LENGTH_KEYS, changed_settings
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import record_seen
from vcc_jax.runtime.orbax_folders import erase_paths
from vcc_jax.runtime.run_files import describe, read_summary, write_summary  # noqa: F401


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

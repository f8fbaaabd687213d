"""The one place where settings choose a task."""

from collections.abc import Sequence

from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.single_label import Ordinal, SingleLabel
from vcc_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.kind: task for task in (SingleLabel, Ordinal, MultiLabel)}


def task_type(data: DataConfig) -> type[Task]:
    if len(data.label_columns) == 1:
        return Ordinal if data.ordinal else SingleLabel
    if data.ordinal:
        raise UserError(
            f"data.ordinal needs one column of grades, but data.label_column names {len(data.label_columns)}."
        )
    return MultiLabel


def choose_task(data: DataConfig, classes: Sequence[str], positive: int | None = None) -> Task:
    """The task with these classes. Those of a multi-label task are its findings, and none is `positive`."""
    kind = task_type(data)
    return kind(tuple(classes), None if kind.is_multi_label else positive)

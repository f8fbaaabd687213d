"""What `data=` can be, and the folder that stands for each kind."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

from vcc_jax.configuration.keys import differences, show_value
from vcc_jax.configuration.schema import DataConfig, DataSource
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.records.arrays import Arrays, save_arrays
from vcc_jax.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a data set was opened."""

    path: Path
    settings: DataConfig
    classes: Sequence[str] | Task | None = None
    make_splits: bool = True


@runtime_checkable
class Opened(Protocol):
    """An opened data set, as `open_dataset` returns it."""

    origin: Origin


# A folder or labels table, an opened data set, or arrays as a tuple or a dict.
Data: TypeAlias = Path | str | Opened | Sequence[object] | Mapping[str, object]


def data_folder(data: Data, settings: DataSource = None, *, for_training: bool = True) -> Path:
    """A path that any process can open as this data. Arrays are saved in the cache for that.

    An opened data set is refused if it was given a setting that `settings` contradicts.
    """
    if isinstance(data, str | os.PathLike):
        return local_path(data)
    if isinstance(data, Opened):
        _check_agreement(data.origin, DataConfig.of(settings), for_training)
        return data.origin.path
    return save_arrays(Arrays.of(data))


def _check_agreement(origin: Origin, wanted: DataConfig, for_training: bool) -> None:
    if for_training and (origin.classes is not None or not origin.make_splits):
        raise UserError(
            "This data set was opened with classes= or make_splits=False, which are for scoring a trained run. "
            "To train on it, open it with open_dataset(data, config.data)."
        )
    opened = dataclasses.asdict(origin.settings)
    chosen = differences(dataclasses.asdict(DataConfig()), opened)
    changes = differences(opened, dataclasses.asdict(wanted))
    clashes = [
        f"data.{key}={show_value(own)}, but the config has {show_value(other)}"
        for key, (own, other) in changes.items()
        if key in chosen
    ]
    if clashes:
        raise UserError(
            f"The data set was opened with {'; and with '.join(clashes)}. "
            "Put its settings into the config, or open it with open_dataset(data, config.data)."
        )
    if changes:
        listed = ", ".join(f"data.{key}={show_value(other)}" for key, (_, other) in changes.items())
        logger.info(f"The data set is opened again with the config's {listed}.")

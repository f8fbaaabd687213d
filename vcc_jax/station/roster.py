"""What a folder of readings knows of the study's images, so that its owner needs nothing but the folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from vcc_jax.station.question import Cells
from vcc_jax.station.study import Study


@dataclass(frozen=True)
class Listed:
    """One image. Its paths start at the folder of readings."""

    image: str
    mask: str
    split: str
    known: Cells  # The data's own answer.
    columns: Mapping[str, str]  # The data's row.


Roster: TypeAlias = Mapping[str, Listed]  # By id.


def relative_path(path: Path, folder: Path) -> str:
    """The way from the folder to a file, which holds when the two are moved together."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def roster_of(study: Study, folder: Path) -> Roster:
    return {
        entry.id: Listed(
            image=relative_path(entry.image, folder),
            mask=relative_path(entry.mask, folder) if isinstance(entry.mask, Path) else "",
            split=entry.split,
            known=study.known.get(entry.id, study.question.unknown),
            columns=entry.columns,
        )
        for entry in study.entries
    }

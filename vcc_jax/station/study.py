"""The images to read, and the answers to choose from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vcc_jax.cases.gaze_import import find_images
from vcc_jax.cases.labels import label_key, spelling
from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.records.bit_depth import with_bit_depth

MAX_CLASSES = 50


@dataclass(frozen=True)
class Study:
    entries: Sequence[Entry]
    classes: tuple[str, ...]
    shuffle: bool = True
    bit_depth: int | None = None

    def order_for(self, reader: str) -> list[Entry]:
        """Each reader's own lasting order. A folder's order often gives the classes away."""
        if not self.shuffle:
            return list(self.entries)
        return sorted(
            self.entries, key=lambda entry: hashlib.sha256(ascii((reader, entry.id)).encode()).digest()
        )


def read_study(data: Path, classes: Sequence[str] | None, shuffle: bool, bit_depth: int | None) -> Study:
    """Without `classes`, the answers are the labels that the folder has. Without `bit_depth`, its images decide."""
    entries = find_images(data)
    first: dict[str, Entry] = {}
    for entry in entries:
        if (other := first.setdefault(entry.id, entry)) is not entry:
            raise UserError(f"{entry.where}: duplicate id {entry.id!r}, also in {other.where}.")
        if not entry.image.is_file():
            raise UserError(f"{entry.where}: there is no image {entry.image}.")
    if classes is None:
        labels = (entry.columns.get("label", "") for entry in entries)
        classes = sorted({label_key(name): spelling(name) for name in labels if label_key(name)}.values())
        if not classes:
            raise UserError(f"{data} has no labels. Name the answers, as in --classes normal,abnormal.")
    names = tuple(map(spelling, classes))
    are_distinct = len(set(map(label_key, names)) - {""}) == len(names)
    if not are_distinct or not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"Readers need 2 to {MAX_CLASSES} different classes to choose from, not {some(map(repr, names))}. "
            "Name them, as in --classes normal,abnormal."
        )
    settings = with_bit_depth(DataConfig(bit_depth=bit_depth), [entry.image for entry in entries])
    return Study(entries, names, shuffle, settings.bit_depth)

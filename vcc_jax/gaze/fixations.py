"""Fixations, and the table that holds them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Shaped
from numpy.typing import ArrayLike

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.units import stated_units
from vcc_jax.tables import Table, read_table

# Fractions may stray a little off the image; pixels are seldom this close to the corner.
_LARGEST_FRACTION = 3.0
_LONGEST_SECONDS = 20.0


@dataclass(frozen=True, eq=False)
class Fixations:
    """Where readers looked in one image: fractions of the upright image, from the top left."""

    x: Float[np.ndarray, " n"]
    y: Float[np.ndarray, " n"]
    weight: Float[np.ndarray, " n"]
    reader: Shaped[np.ndarray, " n"]  # Text; empty where unknown.

    @classmethod
    def of(cls, x: ArrayLike, y: ArrayLike, weight: ArrayLike = 1.0, reader: ArrayLike = "") -> "Fixations":
        """From lists or arrays; one weight or reader stands for all."""
        shape = np.shape(x)
        weights = np.broadcast_to(np.asarray(weight, float), shape)
        readers = np.broadcast_to(np.asarray(reader, np.dtypes.StringDType()), shape)
        return cls(np.asarray(x, float), np.asarray(y, float), weights, readers)

    @classmethod
    def join(cls, parts: Sequence["Fixations"]) -> "Fixations":
        names = ("x", "y", "weight", "reader")
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> "Fixations":
        return Fixations(self.x[rows], self.y[rows], self.weight[rows], self.reader[rows])

    @property
    def on_image(self) -> Bool[np.ndarray, " n"]:
        return (self.x >= 0) & (self.x <= 1) & (self.y >= 0) & (self.y <= 1)

    def usable(self) -> "Fixations":
        """Those that lie on the image and have a weight."""
        return self.take(self.on_image & (self.weight > 0))

    def by_reader(self) -> dict[str, "Fixations"]:
        return {name: self.take(rows) for name, rows in group_rows(self.reader).items()}

    def of_readers(self, readers: Collection[str]) -> "Fixations":
        """Those of the named readers, or all if none is named."""
        return self.take(np.array([name in readers for name in self.reader], bool)) if readers else self

    def in_fractions(self, height: float, width: float) -> "Fixations":
        """Converts coordinates that are still pixels."""
        return replace(self, x=self.x / width, y=self.y / height)

    def canonical(self) -> Float[np.ndarray, "n 3"]:
        """Rows of x, y and weight, in an order that does not depend on the file's."""
        return np.stack([self.x, self.y, self.weight], axis=1)[np.lexsort((self.weight, self.y, self.x))]


@dataclass
class FixationTable:
    """The fixations of many images, before the images' sizes are known."""

    path: Path
    by_id: dict[str, Fixations]
    in_pixels: Collection[str] = ()  # The ids whose coordinates still have to be divided by the size.
    notes: list[str] = field(default_factory=list)


def group_rows(keys: Shaped[np.ndarray, " n"]) -> dict[str, np.ndarray]:
    """The row numbers of each key, in file order; keys are sorted."""
    numbers: dict[str, int] = {}
    codes = np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), int, len(keys))
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return {key: groups[numbers[key]] for key in sorted(numbers)}


def group_by_id(ids: Shaped[np.ndarray, " n"], fixations: Fixations) -> dict[str, Fixations]:
    return {name: fixations.take(rows) for name, rows in group_rows(ids).items()}


def read_fixations(path: Path, units: str = "auto", *, need_id: bool = True) -> FixationTable:
    """Reads a fixations.csv. Without an id column, every row has the id ''."""
    required = ("id", "x", "y") if need_id else ("x", "y")
    table = read_table(path, required, optional=("id", "duration", "weight", "reader", "units"))
    stated = stated_units(table)
    x, y = table.numbers("x", missing=np.nan), table.numbers("y", missing=np.nan)
    notes = []
    if (lost := np.isnan(x) | np.isnan(y)).any():
        notes.append(f"{table.path.name}: rows without a position are left out ({lost.sum():,}).")
        table, x, y = table.take(~lost), x[~lost], y[~lost]
    ids = table.array("id") if "id" in table else np.full(len(table), "")
    lacks_id = ids == ""
    if lacks_id.any() and (need_id or not lacks_id.all()):
        raise UserError(f"{table.where(int(lacks_id.argmax()))}: the id is empty.")
    given = choose({"auto": None, "fractions": False, "pixels": True}, units, "data.gaze_units")
    how = "data.gaze_units overrides this" if given is None else "as data.gaze_units says"
    if stated:
        given, how = stated == "pixels", "as its units column says"
    pixels = _look_like_pixels(table, x, y) if given is None else given
    notes.append(
        f"{table.path.name}: x and y are read as {'pixels' if pixels else 'fractions'} of the image ({how})."
    )
    reader = table.array("reader") if "reader" in table else ""
    by_id = group_by_id(ids, Fixations.of(x, y, _weights(table, notes), reader))
    return FixationTable(table.path, by_id, set(by_id) if pixels else (), notes)


def _look_like_pixels(table: Table, x: np.ndarray, y: np.ndarray) -> bool:
    reach = np.maximum(x, y)
    telling = np.flatnonzero(reach > 0)  # Trackers write 0 or -1 for lost gaze, whatever the unit.
    large = reach[telling] > _LARGEST_FRACTION
    if large.any() and 0.1 < large.mean() < 0.9 and min(large.sum(), (~large).sum()) > 1:
        raise UserError(
            f"{table.where(telling[large.argmax()])} looks like pixels, but line "
            f"{table.lines[telling[large.argmin()]]} like fractions of the image. Use one unit in the whole "
            "file, or set data.gaze_units=fractions or data.gaze_units=pixels."
        )
    return bool(large.any() and large.mean() >= 0.5)


def _weights(table: Table, notes: list[str]) -> Float[np.ndarray, " n"]:
    filled = [name for name in ("duration", "weight") if name in table and (table.array(name) != "").any()]
    if not filled:
        return np.ones(len(table))
    name = filled[0]
    weights = table.numbers(name)
    if (bad := (weights < 0) | (weights > 1e15)).any():
        row = int(bad.argmax())
        raise UserError(f"{table.where(row)}: {name} is {weights[row]:g}; it must lie between 0 and 1e15.")
    if name == "duration" and np.median(weights) > _LONGEST_SECONDS:
        notes.append(f"{table.path.name}: durations are read as milliseconds.")
        return weights / 1000
    return weights

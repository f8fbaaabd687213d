"""The cache of rows, each found by a hash of what went into it.

The rows of one kind and recipe share a folder of segments, whichever data sets they come from. A build adds
segments for the rows that the folder lacks, so it neither repeats work nor loses much when it is stopped.
"""

import dataclasses
import logging
import math
import os
import shutil
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource

from vcc_jax.cases.file_facts import FORMAT_VERSION
from vcc_jax.cases.memos import key_of
from vcc_jax.errors import machine_fault
from vcc_jax.files import Lease, cache_folder
from vcc_jax.records import segments
from vcc_jax.runs.locks import locked

logger = logging.getLogger(__name__)

Row: TypeAlias = dict[str, np.ndarray]
Maker: TypeAlias = Callable[
    [Sequence[str]], Generator[Row, None, None]
]  # From names to their rows, in order.
Place: TypeAlias = tuple[Path, int]  # A segment, and a row's number in it.

_SEGMENTS_PER_BUILD = 32  # A build that is stopped loses at most one.
_FEWEST_ROWS = 16
_MAX_OPEN_SEGMENTS = 128


@dataclasses.dataclass(frozen=True)
class RowKind:
    name: str  # Lower-case letters and underscores.
    features: tfds.features.FeaturesDict


class StoredRows:
    """`rows[name]` reads one row, from any thread. While it lives, its rows are not pruned."""

    def __init__(self, kind: RowKind, places: Mapping[str, Place], make: Maker, lease: Lease) -> None:
        self._kind, self._places, self._make, self._lease = kind, places, make, lease
        self._sources: dict[Path, ArrayRecordDataSource] = {}
        self._has_warned = False

    def __getstate__(self) -> dict[str, object]:
        """Another process opens readers of its own."""
        return vars(self) | {"_sources": {}}

    def __getitem__(self, name: str) -> Row:
        segment, number = self._places[name]
        try:
            serialised = self._source(segment)[number]
        except Exception as error:  # ArrayRecord checks each record, and raises several kinds of error.
            if machine_fault(error):
                raise
            return self._make_again(name, segment)
        return self._kind.features.deserialize_example_np(serialised)

    def _source(self, segment: Path) -> ArrayRecordDataSource:
        if (source := self._sources.get(segment)) is None:
            if len(self._sources) >= _MAX_OPEN_SEGMENTS:
                self._sources = {}
            source = self._sources[segment] = ArrayRecordDataSource(segment / segments.SHARD)
        return source

    def _make_again(self, name: str, segment: Path) -> Row:
        segments.distrust(segment)
        self._sources.pop(segment, None)  # A reader that has failed fails for every row.
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The cache {segment} was damaged or deleted while in use, so its rows are made from the data "
                "again. That is slower until the next command repairs the cache."
            )
        (row,) = self._make([name])
        return row


def cached_rows(kind: RowKind, recipe: object, contents: Mapping[str, object], make: Maker) -> StoredRows:
    """A row for each name of `contents`. Those that the cache lacks are made and stored.

    A row must depend only on `recipe`, which all share, and on its own `contents`. Both are plain values.
    """
    folder = cache_folder("datasets") / f"{kind.name}-{key_of(FORMAT_VERSION, recipe)}"
    lease = Lease(folder)
    folder.mkdir(exist_ok=True)
    keys = {name: key_of(content) for name, content in contents.items()}
    name_of = {key: name for name, key in keys.items()}
    places = _find(folder, name_of)
    if len(places) < len(name_of):
        build = folder / key_of(sorted(name_of))
        busy = "Waiting for another process, which is preparing the same data."
        with locked(build.with_suffix(".lock"), busy, wait=True):
            places |= _find(folder, name_of.keys() - places.keys())
            missing = {key: name for key, name in name_of.items() if key not in places}
            places |= _build(build.with_suffix(".partial"), kind, missing, make)
    return StoredRows(kind, {name: places[key] for name, key in keys.items()}, make, lease)


def _find(folder: Path, wanted: Collection[str]) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for segment in sorted(path for path in folder.iterdir() if path.is_dir() and not path.suffix):
        if (keys := segments.read_keys(segment)) is None:
            logger.info(f"The cache {segment} is damaged, and is removed.")
            shutil.rmtree(segment, ignore_errors=True)
        elif own := {
            key: (segment, row) for row, key in enumerate(keys) if key in wanted and key not in places
        }:
            places |= own
            os.utime(segment)  # The time of its last use.
    return places


def _build(partial: Path, kind: RowKind, missing: Mapping[str, str], make: Maker) -> dict[str, Place]:
    """`missing` has the name for each key."""
    keys = list(missing)
    length = min(max(math.ceil(len(keys) / _SEGMENTS_PER_BUILD), _FEWEST_ROWS), segments.MAX_ROWS)
    places: dict[str, Place] = {}
    with closing(make(list(missing.values()))) as rows:
        for start in range(0, len(keys), length):
            own = keys[start : start + length]
            segment = segments.write_segment(partial, kind.features, own, rows)
            places |= {key: (segment, row) for row, key in enumerate(own)}
    return places

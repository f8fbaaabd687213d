"""The cache of TFDS data sets, each named by a hash of what went into it.

The shards are written directly and then described to TFDS, as its guide "Load external tfrecord" shows.
A `DatasetBuilder` would ask TFDS's public bucket about the user's data, and hold a shard in memory.
"""

import hashlib
import itertools
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

from vcc_jax.cases.case import Case
from vcc_jax.cases.file_facts import FORMAT_VERSION
from vcc_jax.errors import UserError, machine_fault
from vcc_jax.files import cache_folder
from vcc_jax.parallel import map_with_progress
from vcc_jax.runs.locks import locked

logger = logging.getLogger(__name__)

Row: TypeAlias = dict[str, np.ndarray]  # Parts of a record without their padding, as `_FEATURES` names them.

_SPLIT = "cases"  # Splits are lists of indices, so that changing them rebuilds nothing.
_SHARD_LENGTH = 4096
_CHECKSUMS = "checksums"

_FEATURES = {
    "images": {
        "image": tfds.features.Tensor(shape=(None, None, None), dtype=np.uint16, encoding="bytes"),
        "mask": tfds.features.Tensor(shape=(None, None), dtype=np.bool_, encoding="zlib"),
    },
    "gaze": {"gaze": tfds.features.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes")},
}


class StoredRows:
    """A cached data set, with a row for each of the cases that it was made from."""

    def __init__(self, folder: Path, cases: Sequence[Case]) -> None:
        self._folder = folder
        self._places = {case.id: place for place, case in enumerate(cases)}
        self._source = tfds.builder_from_directory(folder).as_data_source(_SPLIT)

    def __getitem__(self, case: Case) -> Row:
        place = self._places[case.id]
        try:
            return self._source[place]
        except Exception as error:  # ArrayRecord checks each record, and raises several kinds of error.
            if machine_fault(error):
                raise
            raise UserError(
                f"The cache {self._folder} was damaged or deleted while in use. "
                "Run the same command again, which rebuilds it."
            ) from error


def cached_rows(
    kind: str, contents: Iterable[object], cases: Sequence[Case], make: Callable[[Case], Row]
) -> StoredRows:
    """The rows `make(case)`, which are built unless the cache has them for the same `contents`."""
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for content in contents:
        digest.update(ascii(content).encode())
    folder = cache_folder("datasets") / f"{kind}-{digest.hexdigest()[:32]}"
    if not _is_whole(folder):
        busy = "Waiting for another process, which is preparing the same data."
        with locked(folder.with_suffix(".lock"), busy, wait=True):
            if not _is_whole(folder):
                _build(folder, kind, cases, make)
    return StoredRows(folder, cases)


def _checksums(folder: Path) -> bytes:
    lines = []
    for path in sorted(folder.glob("*.*")):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            lines.append(f"{path.name} {file.tell()} {checksum:08x}\n")
    return "".join(lines).encode()


def _is_whole(folder: Path) -> bool:
    """Reads every byte, since damage that shows only during training would stop it."""
    try:
        expected = (folder / _CHECKSUMS).read_bytes()
        return bool(expected) and expected == _checksums(folder)
    except OSError:
        return False


def _build(folder: Path, kind: str, cases: Sequence[Case], make: Callable[[Case], Row]) -> None:
    partial = folder.with_suffix(".partial")
    if folder.exists():
        logger.info(f"The cache {folder} is damaged, and is built again.")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        with closing(map_with_progress(make, cases, f"Preparing {kind}")) as rows:
            _write_dataset(partial, tfds.features.FeaturesDict(_FEATURES[kind]), rows, len(cases))
        (partial / _CHECKSUMS).write_bytes(_checksums(partial))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_dataset(
    folder: Path, features: tfds.features.FeaturesDict, rows: Iterator[Row], count: int
) -> None:
    lengths = [min(_SHARD_LENGTH, count - start) for start in range(0, count, _SHARD_LENGTH)]
    names = tfds.core.ShardedFileTemplate(
        data_dir=folder, dataset_name="vcc_cases", split=_SPLIT, filetype_suffix="array_record"
    )
    shards = names.sharded_filepaths(len(lengths))
    for shard, length in zip(shards, lengths, strict=True):
        _write_shard(os.fspath(shard), map(features.serialize_example, itertools.islice(rows, length)))
    size = sum(Path(shard).stat().st_size for shard in shards)
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=[tfds.core.SplitInfo(_SPLIT, lengths, size, filename_template=names)],
        version=f"{FORMAT_VERSION}.0.0",
        check_data=False,  # The check needs TensorFlow, and prints.
        disable_shuffling=True,
    )


def _write_shard(path: str, serialised_rows: Iterable[bytes]) -> None:
    """Without compression, which would take most of the time to write or read a record."""
    try:
        with closing(ArrayRecordWriter(path, "group_size:1,uncompressed")) as file:
            for serialised in serialised_rows:
                file.write(serialised)
    except RuntimeError as error:  # How ArrayRecord reports a failed write.
        raise OSError(f"The cache could not be written (VCC_CACHE moves it): {error}") from error

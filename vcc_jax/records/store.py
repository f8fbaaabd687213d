"""The cache of TFDS data sets, each named by a hash of what went into it."""

import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core import writer

from vcc_jax.cases.file_facts import FORMAT_VERSION
from vcc_jax.errors import UserError, machine_fault
from vcc_jax.files import cache_folder
from vcc_jax.parallel import map_with_progress
from vcc_jax.runs.locks import locked

logger = logging.getLogger(__name__)

Example = dict[str, np.ndarray]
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


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Nothing about a user's data is asked of TFDS's public bucket."""


class _PlainWriter(writer.ExampleWriter):
    """Without compression, which would take most of the time to write or read a record."""

    def write(self, path: Any, examples: Iterable[tuple[Any, bytes]]) -> None:
        try:
            with closing(ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")) as file:
                for _, serialised in examples:
                    file.write(serialised)
        except RuntimeError as error:  # How ArrayRecord reports a failed write.
            raise OSError(f"The cache could not be written (VCC_CACHE moves it): {error}") from error


class VccCases(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes examples as they arrive; GeneratorBasedBuilder would hold them in memory to shuffle them."""

    VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")

    def __init__(
        self, folder: Path, features: Mapping[str, Any], examples: Iterator[Example], count: int
    ) -> None:
        self._features, self._examples, self._count = features, examples, count
        super().__init__(data_dir=folder, file_format="array_record")

    def _info(self) -> Any:
        return _LocalInfo(
            builder=self, features=tfds.features.FeaturesDict(self._features), disable_shuffling=True
        )

    def _log_download_bytes(self) -> None:
        """TFDS would announce a download, on stdout."""

    _log_download_done = _log_download_bytes

    def _example_writer(self) -> Any:
        return _PlainWriter(self.info.file_format)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Any]]]:
        def shard(start: int) -> Callable[[], Iterator[tuple[int, Example]]]:
            def examples() -> Iterator[tuple[int, Example]]:
                for key in range(start, min(start + _SHARD_LENGTH, self._count)):
                    example = next(self._examples)
                    yield key, example
                    example.clear()  # TFDS keeps a shard's examples, only to count them.

            return examples

        return {_SPLIT: [shard(start) for start in range(0, self._count, _SHARD_LENGTH)]}


class Source:
    """The examples of a cached data set, by row."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._examples = tfds.builder_from_directory(folder).as_data_source(_SPLIT)

    def __getitem__(self, row: int) -> Example:
        try:
            return self._examples[row]
        except Exception as error:  # ArrayRecord checks each record, and raises several kinds of error.
            if machine_fault(error):
                raise
            raise UserError(
                f"The cache {self._folder} was damaged or deleted while in use. "
                "Run the same command again, which rebuilds it."
            ) from error


def cached_source(
    kind: str, contents: Iterable[Any], items: Sequence[Any], make: Callable[[Any], Example]
) -> Source:
    """A TFDS data source of `make(item)`, built unless the cache has one for the same `contents`."""
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for content in contents:
        digest.update(ascii(content).encode())
    folder = cache_folder("datasets") / f"{kind}-{digest.hexdigest()[:32]}"
    if not _is_whole(folder):
        busy = "Waiting for another process, which is preparing the same data."
        with locked(folder.with_suffix(".lock"), busy, wait=True):
            if not _is_whole(folder):
                _build(folder, kind, items, make)
    return Source(folder)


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


def _build(folder: Path, kind: str, items: Sequence[Any], make: Callable[[Any], Example]) -> None:
    partial = folder.with_suffix(".partial")
    if folder.exists():
        logger.info(f"The cache {folder} is damaged, and is built again.")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    tfds.disable_progress_bar()  # Ours counts the same work, and stays out of log files.
    examples = map_with_progress(make, items, f"Preparing {kind}")
    try:
        builder = VccCases(partial, _FEATURES[kind], examples, len(items))
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        next(examples, None)  # Lets the progress bar finish.
        built = Path(builder.data_dir)
        (built / _CHECKSUMS).write_bytes(_checksums(built))
        built.rename(folder)
    finally:
        examples.close()
        shutil.rmtree(partial, ignore_errors=True)

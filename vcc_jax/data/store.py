"""The cache of TFDS data sets, each named by a hash of what went into it."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core import writer

from vcc_jax.data.parallel import map_with_progress
from vcc_jax.data.survey import FORMAT_VERSION
from vcc_jax.files import cache_folder

logger = logging.getLogger(__name__)

Example = dict[str, np.ndarray]
_SPLIT = "cases"  # Splits are lists of indices, so that changing them rebuilds nothing.
_SHARD_LENGTH = 4096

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
        file = ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")
        try:
            for _, serialised in examples:
                file.write(serialised)
        finally:
            file.close()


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


def cached_source(
    kind: str, contents: Iterable[Any], items: Sequence[Any], make: Callable[[Any], Example]
) -> Any:
    """A TFDS data source of `make(item)`, built unless the cache has one for the same `contents`."""
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for content in contents:
        digest.update(ascii(content).encode())
    folder = cache_folder("datasets") / f"{kind}-{digest.hexdigest()[:32]}"
    if not _is_whole(folder):
        lock = filelock.FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            logger.info("Waiting for another process, which is preparing the same data.")
            lock.acquire()
        try:
            if not _is_whole(folder):
                _build(folder, kind, items, make)
        finally:
            lock.release()
    return tfds.builder_from_directory(folder).as_data_source(_SPLIT)


def _listing(folder: Path) -> str:
    return "".join(f"{path.name} {path.stat().st_size}\n" for path in sorted(folder.glob("*.*")))


def _is_whole(folder: Path) -> bool:
    """Scratch disks delete old files one by one, so a folder's presence is not enough."""
    try:
        return (folder / "sizes").read_text() == _listing(folder)
    except FileNotFoundError:
        return False


def _build(folder: Path, kind: str, items: Sequence[Any], make: Callable[[Any], Example]) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    examples = map_with_progress(make, items, f"Preparing {kind}")
    try:
        builder = VccCases(partial, _FEATURES[kind], examples, len(items))
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        next(examples, None)  # Lets the progress bar finish.
        built = Path(builder.data_dir)
        (built / "sizes").write_text(_listing(built))
        built.rename(folder)
    finally:
        examples.close()
        shutil.rmtree(partial, ignore_errors=True)

"""Writes TFDS data sets.

The shards are written directly and then described to TFDS, as its guide "Load external tfrecord" shows.
A `DatasetBuilder` would ask TFDS's public bucket about the user's data, and hold a shard in memory.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core import SplitInfo
from tensorflow_datasets.core.features import FeaturesDict

from vcc_jax.cases.file_facts import FORMAT_VERSION

_NAME = "vcc_cases"
_SHARD_LENGTH = 4096

Fields = Mapping[str, object]  # A row, by feature.


def write_records(path: Path, records: Iterable[bytes], *, compress: bool) -> None:
    """One ArrayRecord file, from which any one record can be read quickly."""
    options = "group_size:1,zstd:3" if compress else "group_size:1,uncompressed"
    try:
        with closing(ArrayRecordWriter(str(path), options)) as file:
            for record in records:
                file.write(record)
    except RuntimeError as error:  # How ArrayRecord reports a failed write.
        raise OSError(f"{path} could not be written: {error}") from error


def write_split(
    folder: Path, split: str, features: FeaturesDict, rows: Iterator[Fields], count: int, *, compress: bool
) -> SplitInfo:
    """Writes the next `count` rows."""
    lengths = [min(_SHARD_LENGTH, count - start) for start in range(0, count, _SHARD_LENGTH)]
    names = tfds.core.ShardedFileTemplate(
        data_dir=folder, dataset_name=_NAME, split=split, filetype_suffix="array_record"
    )
    shards = [Path(shard) for shard in names.sharded_filepaths(len(lengths))]
    for shard, length in zip(shards, lengths, strict=True):
        records = map(features.serialize_example, itertools.islice(rows, length))
        write_records(shard, records, compress=compress)
    size = sum(shard.stat().st_size for shard in shards)
    return SplitInfo(split, lengths, size, filename_template=names)


def describe(folder: Path, features: FeaturesDict, splits: list[SplitInfo], description: str = "") -> None:
    """Adds the files by which TFDS knows the folder."""
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features=features,
        split_infos=splits,
        version=f"{FORMAT_VERSION}.0.0",
        check_data=False,  # The check needs TensorFlow, and prints.
        disable_shuffling=True,
        description=description,
    )

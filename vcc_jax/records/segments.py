"""A segment: a small TFDS data set in the cache that is written once, with a key for each of its rows."""

import contextlib
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tensorflow_datasets as tfds

from vcc_jax.files import write_atomically
from vcc_jax.records.tfds_files import describe, write_split

SHARD = "vcc_cases-cases.array_record-00000-of-00001"
MAX_ROWS = 4096  # One shard.

_SPLIT = "cases"  # Splits are lists of indices, so that changing them rebuilds nothing.
_KEYS, _CHECKSUMS, _VERIFIED = "keys.txt", "checksums", "verified"
_BACKDATED_S = 10  # File clocks tick slowly. Any later write then gives a file another time.


def write_segment(
    partial: Path,
    features: tfds.features.FeaturesDict,
    keys: Sequence[str],
    rows: Iterator[Mapping[str, object]],
) -> Path:
    """Writes a row for each key into the folder `partial`, which gets a name of its own once it is whole."""
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        # Compression would take most of the time to write or read a record.
        describe(partial, features, [write_split(partial, _SPLIT, features, rows, len(keys), compress=False)])
        (partial / _KEYS).write_text("\n".join(keys))
        (partial / _CHECKSUMS).write_bytes(_checksums(partial))
        earlier = time.time() - _BACKDATED_S
        for path in partial.iterdir():
            os.utime(path, (earlier, earlier))
        (partial / _VERIFIED).write_bytes(_stamps(partial))
        return partial.rename(partial.with_name(uuid.uuid4().hex))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_keys(segment: Path) -> list[str] | None:
    """None if it is damaged. Its checksums are worked out only if a file was touched since they last held."""
    try:
        stamps = _stamps(segment)
        if not _was_verified(segment, stamps):
            if (segment / _CHECKSUMS).read_bytes() != _checksums(segment):
                return None
            write_atomically(segment / _VERIFIED, stamps)
        return (segment / _KEYS).read_text(errors="replace").split("\n")
    except FileNotFoundError:
        return None


def distrust(segment: Path) -> None:
    """Has it read through when it is next opened."""
    (segment / _VERIFIED).unlink(missing_ok=True)


def _was_verified(segment: Path, stamps: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return (segment / _VERIFIED).read_bytes() == stamps
    return False


def _contents(segment: Path) -> list[Path]:
    return sorted(segment.glob("[!.]*.*"))


def _stamps(segment: Path) -> bytes:
    statuses = {path.name: path.stat() for path in [*_contents(segment), segment / _CHECKSUMS]}
    lines = [f"{name} {own.st_size} {own.st_mtime_ns} {own.st_ctime_ns}\n" for name, own in statuses.items()]
    return "".join(lines).encode()


def _checksums(segment: Path) -> bytes:
    lines = []
    for path in _contents(segment):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            lines.append(f"{path.name} {file.tell()} {checksum:08x}\n")
    return "".join(lines).encode()

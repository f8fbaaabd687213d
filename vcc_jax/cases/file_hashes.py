"""The hash of each file's bytes. A file is read for it only if the file system says that it is new."""

import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vcc_jax.cases.memos import key_of, noting, recall
from vcc_jax.files import sha256_of
from vcc_jax.imaging.decoded import MAX_FILE_BYTES
from vcc_jax.parallel import map_with_progress

_TOPIC = "hashes"
# File clocks tick slowly: a file this new could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9
_UNSETTLED = ""


class FileHash(NamedTuple):
    sha256: str
    stamp: str

    def still_holds(self, path: Path) -> bool:
        return _hash(path) == self.sha256 if self.stamp == _UNSETTLED else _stamp(path) == self.stamp


def hash_files(paths: Sequence[Path]) -> dict[Path, FileHash]:
    """Files that cannot be read, or are too large for an image, are left out."""
    stamps = {path: stamp for path in paths if (stamp := _stamp(path)) is not None}
    known = recall(_TOPIC, set(stamps.values()) - {_UNSETTLED})
    hashes = {path: FileHash(known[stamp], stamp) for path, stamp in stamps.items() if stamp in known}
    pending = [path for path in stamps if path not in hashes]
    with noting(_TOPIC) as note:
        for path, sha256 in zip(pending, map_with_progress(_hash, pending, "Reading files"), strict=True):
            if sha256 is not None:
                hashes[path] = FileHash(sha256, stamps[path])
                if stamps[path] != _UNSETTLED:
                    note(stamps[path], sha256)
    return hashes


def _hash(path: Path) -> str | None:
    try:
        return sha256_of(path)
    except OSError:
        return None  # Decoding the file names the cause.


def _stamp(path: Path) -> str | None:
    """It changes when the file does, even if its time is put back, but not when its folder is renamed."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
        return None
    if time.time_ns() - status.st_ctime_ns <= _SETTLED_NS:
        return _UNSETTLED
    return key_of(path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

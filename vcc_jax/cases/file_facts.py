"""Decodes every file once, to find the bad ones and to learn what splits and the cache need to know."""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vcc_jax.errors import UserError
from vcc_jax.files import cache_folder, write_atomically
from vcc_jax.imaging import overlays
from vcc_jax.imaging.reading import read_overlay, read_picture
from vcc_jax.imaging.scaling import common_depth
from vcc_jax.imaging.signatures import signature_of
from vcc_jax.parallel import map_with_progress

# Raise it whenever a file would decode, or a record come out, differently.
FORMAT_VERSION = 2
# File clocks tick slowly: a file this new could change again and keep its time stamps.
_SETTLED_NS = 2 * 10**9


class Facts(NamedTuple):
    pixels: str
    height: int
    width: int
    orientation: int
    lossy: bool
    patient: str
    view: str
    inferred_bits: int
    is_flat: bool
    is_black: bool
    signature: str

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


File = tuple[str, Path]  # Its role, which is "image", "mask" or "gaze_map", and its path.
Findings = dict[File, Facts | str]  # A file's facts, or why it cannot be used.


def survey(data: Path, files: Iterable[File], bit_depth: int | None) -> tuple[Findings, int | None]:
    """What the files hold, and the one depth at which the images are read: `bit_depth`, if it is given."""
    found = _survey_at(data, list(dict.fromkeys(files)), None)
    images = {file: facts for file, facts in found.items() if file[0] == "image" and isinstance(facts, Facts)}
    bit_depth = bit_depth or common_depth(facts.inferred_bits for facts in images.values())
    rescaled = [file for file, facts in images.items() if facts.inferred_bits not in (0, bit_depth)]
    for file, facts in _survey_at(data, rescaled, bit_depth).items():
        # The signature stays that of the image by itself, and so is the same in every data set.
        found[file] = facts if isinstance(facts, str) else facts._replace(signature=images[file].signature)
    return found, bit_depth


def _survey_at(data: Path, files: Sequence[File], bit_depth: int | None) -> Findings:
    """Unchanged files are not decoded again."""
    name = hashlib.sha256(ascii((FORMAT_VERSION, data.resolve(), bit_depth)).encode()).hexdigest()[:32]
    memo_path = cache_folder("surveys") / f"{name}.memo"
    memo = _read_memo(memo_path)

    found: Findings = {}
    pending = []
    for role, path in files:
        key, stamp = f"{role} {path.absolute()}", _stamp(path)
        if stamp and key in memo and memo[key][0] == stamp:
            found[role, path] = Facts(*memo[key][1])
        else:
            pending.append((role, path, key, stamp))
    try:
        results = map_with_progress(
            lambda item: _look_at(item[0], item[1], bit_depth), pending, "Checking images"
        )
        for (role, path, key, stamp), result in zip(pending, results, strict=True):
            found[role, path] = result
            if stamp and isinstance(result, Facts):
                memo[key] = stamp, result
    finally:
        if any(stamp for *_, stamp in pending):
            _write_memo(memo_path, memo)
    return found


def _read_memo(path: Path) -> dict[str, Any]:
    """A memo that is missing or damaged is empty, so that the files are decoded again."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return {}
    return json.loads(content) if checksum == _checksum(content) else {}


def _write_memo(path: Path, memo: dict[str, Any]) -> None:
    content = json.dumps(memo).encode()
    write_atomically(path, _checksum(content) + b"\n" + content)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _stamp(path: Path) -> list[int] | None:
    """What changes when a file does, even if its modification time is put back."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino] if is_settled else None


def _look_at(role: str, path: Path, bit_depth: int | None) -> Facts | str:
    try:
        picture = read_picture(path, bit_depth) if role == "image" else read_overlay(path)
        if role == "gaze_map":
            overlays.heat_map_of(picture, path)
    except UserError as error:
        return str(error)
    low, high = picture.levels.min(), picture.levels.max()
    return Facts(
        picture.digest(),
        *picture.size,
        picture.orientation if picture.orientation in range(1, 9) else 1,
        picture.lossy,
        picture.patient,
        picture.view,
        picture.inferred_bits,
        is_flat=bool(low == high),
        is_black=bool(high == 0),
        signature=signature_of(picture.levels) if role == "image" else "",
    )

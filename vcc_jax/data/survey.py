"""Decodes every file once, to find the bad ones and to learn what splits and the cache need to know."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from vcc_jax.data import overlays
from vcc_jax.data.images import read_picture
from vcc_jax.data.parallel import map_with_progress
from vcc_jax.errors import UserError
from vcc_jax.files import cache_folder, write_atomically

# Raise it whenever a file would decode, or a record come out, differently.
FORMAT_VERSION = 1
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

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


def survey(
    data: Path, files: Iterable[tuple[str, Path]], bit_depth: int | None
) -> dict[tuple[str, Path], Facts | str]:
    """For each (role, path), its facts or why it cannot be used. Unchanged files are not decoded again.

    The role is "image", "mask" or "gaze_map".
    """
    name = hashlib.sha256(ascii((FORMAT_VERSION, data.resolve(), bit_depth)).encode()).hexdigest()[:32]
    memo_path = cache_folder("surveys") / f"{name}.json"
    memo: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError, ValueError):
        memo = json.loads(memo_path.read_bytes())

    found: dict[tuple[str, Path], Facts | str] = {}
    pending = []
    for role, path in dict.fromkeys(files):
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
            write_atomically(memo_path, json.dumps(memo))
    return found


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
        picture = read_picture(path, bit_depth if role == "image" else None)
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
    )

"""Small results that the cache keeps by key, such as what decoding a file showed.

Each process appends to a file of its own, a line at a time. So no lock is needed, and a kill loses nothing.
"""

import contextlib
import functools
import json
import os
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from vcc_jax.files import cache_folder
from vcc_jax.hashing import value_digest

CACHE_PART = "surveys"
_KEY_LENGTH = 32


def key_of(*values: object) -> str:
    """A key that is the same for the same plain values."""
    return value_digest(values)[:_KEY_LENGTH]


def get_all(topic: str, keys: Collection[str]) -> dict[str, Any]:
    """The values of those keys that are known. A damaged line counts as absent."""
    missing = {key.encode() for key in keys}
    found: dict[str, Any] = {}
    for path in sorted(cache_folder(CACHE_PART).glob(f"{topic}-*.memo")):
        if not missing:
            break
        known_before = len(found)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # It may just have been pruned.
            for line in file:
                if (key := line[:_KEY_LENGTH]) in missing and line == _line(
                    content := line.rpartition(b" ")[0]
                ):
                    found[key.decode()] = json.loads(content[_KEY_LENGTH:].decode())
                    missing.remove(key)
            if len(found) > known_before:
                os.utime(path)  # The time of its last use.
    return found


@contextlib.contextmanager
def putting(topic: str) -> Iterator[Callable[[str, object], None]]:
    """Yields a function that stores a JSON value under a key."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def own_file() -> BinaryIO:
            path = cache_folder(CACHE_PART) / f"{topic}-{uuid.uuid4().hex}.memo"
            return stack.enter_context(path.open("wb"))

        def put(key: str, value: object) -> None:
            own_file().write(_line(f"{key}{json.dumps(value)}".encode()))
            own_file().flush()

        yield put


def _line(content: bytes) -> bytes:
    return b"%b %08x\n" % (content, zlib.crc32(content))

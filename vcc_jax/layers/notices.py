"""What layers do on their own to fit an image's size. A model is traced many times, but a run says each once."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Sequence

log = logging.getLogger(__name__)

_said: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("said", default=None)


@contextlib.contextmanager
def logging_notices() -> Iterator[None]:
    """Within this, each distinct notice is logged once. Outside it, none is."""
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)


def notice(sentence: str) -> None:
    said = _said.get()
    if said is not None and sentence not in said:
        said.add(sentence)
        log.info(sentence)


def notice_resized_table(whose: str, old: Sequence[int], new: Sequence[int]) -> None:
    if tuple(old) != tuple(new):
        notice(f"The position table of {whose} is resized from {old[0]} x {old[1]} to {new[0]} x {new[1]}.")

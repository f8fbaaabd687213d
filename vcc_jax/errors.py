"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(Exception):
    """A mistake in the user's files or settings. The command prints it and exits with 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word or, failing that, lists them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."


def choose(options: Mapping[str, T], name: str, what: str) -> T:
    """Looks up a name that the user gave for `what`."""
    if name not in options:
        raise UserError(f"Unknown {what} {name!r}. {suggest(str(name), options)}")
    return options[name]


class TrainingError(Exception):
    """Training had to stop, for instance on a non-finite loss. The command prints it and exits with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message, self.signal = message, signal

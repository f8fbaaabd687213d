"""Sweep folders and reports are passed on, so they do not tell of this machine's folders and users."""

import re
from typing import Any

from vcc_jax.configuration.keys import to_plain
from vcc_jax.runs.record import portable_source

_FOLDERS = re.compile(r"(?<![^\s=('\",\[])(?:~\w*|\.{1,2}|[A-Za-z]:)?[/\\]+(?:[^/\\=\n]+[/\\]+)+")


def without_folders(text: str) -> str:
    """Cuts each path in the text to its last part."""
    return _FOLDERS.sub("", text)


def portable(value: object) -> Any:
    """A config's value, or a list or dict of them, as plain JSON in which files have only their names."""
    plain = to_plain(value)
    if isinstance(plain, dict):
        return {key: portable(item) for key, item in plain.items()}
    if isinstance(plain, list):
        return [portable(item) for item in plain]
    return portable_source(plain) if isinstance(plain, str) else plain

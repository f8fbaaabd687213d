"""Which spellings name the same patient."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

_NO_NAME = ("", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
# Spreadsheets drop leading zeros, write 31 as 31.0 or 31,00, and mark text with an apostrophe.
_WHOLE_NUMBER = re.compile(r"'?([0-9]+)(?:[.,]0{1,2})?")
# patient00001/study1/view1, and the two eyes 10_left and 10_right.
_IN_PATH = (
    re.compile(r"(?:^|/)((?:patient|subject|sub)[ _-]?\d+)(?!\d)", re.IGNORECASE),
    re.compile(r"([^/]*\d)[ _-](?:left|right)$", re.IGNORECASE),
)


def patient_key(name: str) -> str:
    """The same text for P7 and p7, for 00031, 31 and 31.0, and whatever the spaces or the Unicode form.

    Runs store hashes of these keys, so a change here needs a new run format.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    key = "".join(map(_plain_character, folded))
    if number := _WHOLE_NUMBER.fullmatch(key):
        return number[1].lstrip("0") or "0"
    return key


def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if character.isspace() or category in ("Cc", "Cf"):  # Control and zero-width characters.
        return ""
    if category == "Pd":
        return "-"
    return str(unicodedata.decimal(character, character))


def names_a_patient(text: str) -> bool:
    """Whether the text names a patient, which an empty cell and placeholders such as "n/a" do not."""
    return patient_key(text) not in _NO_NAME


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """The one spelling that stands for each name's patient, which is the first in sorted order."""
    first: dict[str, str] = {}
    return {name: first.setdefault(patient_key(name), name) for name in sorted(set(names))}


def patients_in_paths(paths: Sequence[str]) -> list[str] | None:
    """The patient of each path without its suffix, if all name one in the same way, and not all the same one."""
    for pattern in _IN_PATH:
        names = [match[1] for path in paths if (match := pattern.search(path))]
        if len(names) == len(paths) and len(set(names)) > 1:
            return names
    return None

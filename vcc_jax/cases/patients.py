"""Which spellings name the same patient."""

import re
import unicodedata
from collections.abc import Iterable

_NO_NAME = ("", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
# Spreadsheets drop leading zeros, write 31 as 31.0 or 31,00, and mark text with an apostrophe.
_WHOLE_NUMBER = re.compile(r"'?([0-9]+)(?:[.,]0{1,2})?")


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
    """False for an empty cell and for placeholders such as "n/a"."""
    return patient_key(text) not in _NO_NAME


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the one spelling that stands for its patient: the first in sorted order."""
    first: dict[str, str] = {}
    return {name: first.setdefault(patient_key(name), name) for name in sorted(set(names))}

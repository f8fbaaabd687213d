"""Which spellings name the same label, and which labels mean that nothing was found."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from vcc_jax.cases.case import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some

_NEGATIVE = re.compile(
    r"normal|negative|neg|healthy|none|false|absent|benign|control|0|(no|non|not)([ _-].*)?"
)
_NO_FINDING = re.compile(r"normal|none|negative|healthy|no[ _-]?findings?")
# A benign lesion, or a class that is "non-referable", is negative, but can still be seen.
_BACKGROUND = re.compile(r"normal|negative|neg|healthy|none|false|absent|control|0|no([ _-].*|findings?)?")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")


def spelling(label: str) -> str:
    """The label in its plain spelling. Spreadsheets write the class 1 as 1.0, 1,0 or 1.00E+00."""
    label = " ".join(unicodedata.normalize("NFC", label).split()).replace("\N{MINUS SIGN}", "-")
    return re.sub(r"^(-?\d+)([.,]0+)?([eE][+-]0+)?$", r"\1", label)


def label_key(label: str) -> str:
    """A key that is the same for `Normal`, `normal.` and the full-width letters of East Asian keyboards."""
    key = spelling(unicodedata.normalize("NFKC", label)).casefold().removesuffix(".")
    return "" if key in _MISSING else key


def is_negative(label: str) -> bool:
    return bool(_NEGATIVE.fullmatch(label_key(label)))


def names_background(label: str) -> bool:
    return bool(_BACKGROUND.fullmatch(label_key(label)))


def names_no_finding(label: str) -> bool:
    return bool(_NO_FINDING.fullmatch(label_key(label)))


def usual_labels(labels: Iterable[str], problems: Problems) -> list[str]:
    """The commonest spelling of each class."""
    spellings: dict[str, Counter[str]] = {}
    for label in labels:
        if key := label_key(label):
            spellings.setdefault(key, Counter())[label] += 1
    for counts in spellings.values():
        if len(counts) > 1:
            problems.notes.append(f"The labels {some(map(repr, sorted(counts)))} are read as one class.")
    return [max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()]


def merged_labels(settings: DataConfig) -> dict[str, str]:
    """The class that `data.merge_classes` makes of each label, by the label's key."""
    merged: dict[str, str] = {}
    for name, parts in settings.merge_classes.items():
        for part in parts:
            if (earlier := merged.setdefault(label_key(part), name)) != name:
                raise UserError(f"data.merge_classes puts {part!r} into both {earlier!r} and {name!r}.")
    return merged

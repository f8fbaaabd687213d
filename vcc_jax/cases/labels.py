"""From the labels that a folder has to the classes that a model learns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.problems import Problems, some
from vcc_jax.configuration.data_settings import Settings
from vcc_jax.errors import UserError, suggest
from vcc_jax.tables import column_key

_NEGATIVE = re.compile(
    r"normal|negative|neg|healthy|none|false|absent|benign|control|0|(no|non|not)([ _-].*)?"
)
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")


def spelling(label: str) -> str:
    """Spreadsheets write the class 1 as 1.0 or 1,0."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def label_key(label: str) -> str:
    key = spelling(label).casefold()
    return "" if key in _MISSING else key


def _in_order(names: Iterable[str], preferred: Sequence[str]) -> list[str]:
    """The layout's order if it has one, else by name with numbers by value."""

    def rank(name: str) -> tuple[int, list[str]]:
        parts = [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())]
        return preferred.index(name) if name in preferred else len(preferred), parts

    return sorted(names, key=rank)


def positive_index(classes: Sequence[str], settings: Settings) -> int | None:
    if len(classes) != 2:
        return None
    keys = [label_key(name) for name in classes]
    if settings.positive_class is not None:
        if label_key(settings.positive_class) not in keys:
            hint = suggest(settings.positive_class, classes)
            raise UserError(
                f"data.positive_class is {settings.positive_class!r}, which is not a class. {hint}"
            )
        return keys.index(label_key(settings.positive_class))
    return 0 if _NEGATIVE.fullmatch(keys[1]) and not _NEGATIVE.fullmatch(keys[0]) else 1


def negative_classes(classes: Sequence[str], positive: int | None) -> list[bool]:
    """Of two classes, the one that is not positive. Of more, any with a name such as "normal"."""
    if positive is not None:
        return [index != positive for index in range(2)]
    return [bool(_NEGATIVE.fullmatch(label_key(name))) for name in classes]


def assign_classes(
    listing: Listing, settings: Settings, classes: Sequence[str] | None, problems: Problems
) -> tuple[tuple[str, ...], list[tuple[Entry, int]]]:
    """The classes, and the entries that are kept, each with its class or -1 where its label is in error."""
    labelled = _merge_and_drop(listing, settings, problems, strict=classes is None)
    spellings: dict[str, Counter[str]] = {}
    for _, label in labelled:
        if label_key(label):
            spellings.setdefault(label_key(label), Counter())[label] += 1
    for counts in spellings.values():
        if len(counts) > 1:
            problems.notes.append(f"The labels {some(map(repr, sorted(counts)))} are read as one class.")

    if classes is None:
        found = [max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()]
        classes = list(settings.classes) or _in_order(found, listing.class_order)
        if len(set(map(label_key, classes))) < len(classes):
            raise UserError(f"data.classes names a class twice: {some(classes)}.")
        if positive_index(classes, settings) == 0:
            classes = classes[::-1]
        if settings.positive_class is not None and len(classes) > 2:
            raise UserError(
                f"data.positive_class needs two classes, and there are {len(classes)}: {some(classes)}."
            )
    index = {label_key(name): number for number, name in enumerate(classes)}
    if set(index) == set(map(str, range(len(listing.class_order)))):  # The paper's numbers for its classes.
        index |= {label_key(name): index[str(number)] for number, name in enumerate(listing.class_order)}

    unknown: dict[str, list[Entry]] = {}
    for entry, label in labelled:
        if label_key(label) not in index:
            unknown.setdefault(label, []).append(entry)
    for label, entries in unknown.items():
        others = f" (and in {len(entries) - 1:,} more rows)" if len(entries) > 1 else ""
        if label_key(label):
            cause = f"unknown label {label!r}{others}. The classes are {some(classes, 20)}"
        else:
            cause = f"{settings.label_column} is {repr(label) if label else 'empty'}{others}"
        remedy = f"Correct it, or leave such cases out with data.drop_classes='[\"{label}\"]'."
        problems.errors.append(f"{entries[0].where}: {cause}. {remedy}")
    return tuple(classes), [(entry, index.get(label_key(label), -1)) for entry, label in labelled]


def _merge_and_drop(
    listing: Listing, settings: Settings, problems: Problems, strict: bool
) -> list[tuple[Entry, str]]:
    column = column_key(settings.label_column)
    columns = {name for entry in listing.entries for name in entry.columns}
    if column not in columns:
        raise UserError(
            f"{listing.source} has no column {settings.label_column!r}. {suggest(column, columns)}"
        )
    labels = [spelling(entry.columns.get(column, "")) for entry in listing.entries]
    merged: dict[str, str] = {}
    for name, parts in settings.merge_classes.items():
        for part in parts:
            if merged.setdefault(label_key(part), name) != name:
                raise UserError(
                    f"data.merge_classes puts {part!r} into both {merged[label_key(part)]!r} and {name!r}."
                )
    dropped = set(map(label_key, settings.drop_classes))
    present = set(map(label_key, [*labels, *settings.merge_classes, ""]))
    for key, names in (("merge_classes", merged), ("drop_classes", sorted(dropped))):
        for name in names:
            if strict and name not in present:
                raise UserError(f"data.{key} names {name!r}, which no case has. {suggest(name, set(labels))}")
    kept = [
        (entry, name)
        for entry, label in zip(listing.entries, labels, strict=True)
        if not dropped & {label_key(label), label_key(name := merged.get(label_key(label), label))}
    ]
    if len(kept) < len(labels):
        problems.notes.append(
            f"data.drop_classes leaves out {len(labels) - len(kept):,} of {len(labels):,} cases."
        )
    return kept

"""From the labels that a folder has to the classes that a model learns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from vcc_jax.cases.case import Case
from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some, suggest
from vcc_jax.tables import column_key
from vcc_jax.tasks.single_label import SingleLabel
from vcc_jax.tasks.task import Label, Task

UNKNOWN_LABEL = -1  # Of a case whose label is in error. Its files are still checked.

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
        place = preferred.index(name) if name in preferred else len(preferred)
        return place, parts

    return sorted(names, key=rank)


def positive_index(classes: Sequence[str], settings: DataConfig) -> int | None:
    """Of two classes, the one that is a finding: the second, unless only that has a name such as "normal"."""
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


def make_task(classes: Sequence[str], settings: DataConfig) -> Task:
    """The one place where the settings choose a kind of task."""
    return SingleLabel(tuple(classes), positive_index(classes, settings))


def assign_labels(
    listing: Listing, settings: DataConfig, classes: Sequence[str] | None, problems: Problems
) -> tuple[Task, dict[str, Label]]:
    """The task, and by id the label of each entry that is not dropped. `classes` are a trained run's."""
    written = _merge_and_drop(listing, settings, problems, strict=classes is None)
    if not written:
        raise UserError(f"data.drop_classes leaves no case of {listing.source}.")
    found = _usual_spellings(written.values(), problems)
    if classes is None:
        classes = _choose_classes(found, listing, settings)

    numbers = {label_key(name): number for number, name in enumerate(classes)}
    if set(numbers) == set(map(str, range(len(listing.class_order)))):  # The paper's numbers for its classes.
        numbers |= {label_key(name): numbers[str(number)] for number, name in enumerate(listing.class_order)}
    labels = {name: numbers.get(label_key(label), UNKNOWN_LABEL) for name, label in written.items()}

    unknown: dict[str, list[Entry]] = {}
    for entry in listing.entries:
        if labels.get(entry.id) == UNKNOWN_LABEL:
            unknown.setdefault(written[entry.id], []).append(entry)
    problems.errors += [_unknown_label(label, own, classes, settings) for label, own in unknown.items()]
    return make_task(classes, settings), labels


def _usual_spellings(labels: Iterable[str], problems: Problems) -> list[str]:
    """The commonest spelling of each class."""
    spellings: dict[str, Counter[str]] = {}
    for label in labels:
        if key := label_key(label):
            spellings.setdefault(key, Counter())[label] += 1
    for counts in spellings.values():
        if len(counts) > 1:
            problems.notes.append(f"The labels {some(map(repr, sorted(counts)))} are read as one class.")
    return [max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()]


def _choose_classes(found: Sequence[str], listing: Listing, settings: DataConfig) -> list[str]:
    """Of two classes, the positive one comes second."""
    classes = list(settings.classes) or _in_order(found, listing.class_order)
    if len(set(map(label_key, classes))) < len(classes):
        raise UserError(f"data.classes names a class twice: {some(classes)}.")
    if settings.positive_class is not None and len(classes) > 2:
        raise UserError(
            f"data.positive_class needs two classes, and there are {len(classes)}: {some(classes)}."
        )
    if positive_index(classes, settings) == 0:
        classes.reverse()
    return classes


def _unknown_label(label: str, entries: Sequence[Entry], classes: Sequence[str], settings: DataConfig) -> str:
    others = f" (and in {len(entries) - 1:,} more rows)" if len(entries) > 1 else ""
    if label_key(label):
        cause = f"unknown label {label!r}{others}. The classes are {some(classes, 20)}"
    else:
        cause = f"{settings.label_column} is {repr(label) if label else 'empty'}{others}"
    remedy = f"Correct it, or leave such cases out with data.drop_classes='[\"{label}\"]'."
    return f"{entries[0].where}: {cause}. {remedy}"


def _merge_and_drop(
    listing: Listing, settings: DataConfig, problems: Problems, strict: bool
) -> dict[str, str]:
    """By id, the label of each entry that is kept. If `strict`, the settings may name only labels in use."""
    column = column_key(settings.label_column)
    columns = {name for entry in listing.entries for name in entry.columns}
    if column not in columns:
        raise UserError(
            f"{listing.source} has no column {settings.label_column!r}. {suggest(column, columns)}"
        )
    labels = {entry.id: spelling(entry.columns.get(column, "")) for entry in listing.entries}
    merged: dict[str, str] = {}
    for name, parts in settings.merge_classes.items():
        for part in parts:
            if (earlier := merged.setdefault(label_key(part), name)) != name:
                raise UserError(f"data.merge_classes puts {part!r} into both {earlier!r} and {name!r}.")
    dropped = set(map(label_key, settings.drop_classes))
    present = set(map(label_key, [*labels.values(), *settings.merge_classes, ""]))
    for key, names in (("merge_classes", merged), ("drop_classes", sorted(dropped))):
        if strict and (absent := [name for name in names if name not in present]):
            hint = suggest(absent[0], set(labels.values()))
            raise UserError(f"data.{key} names {absent[0]!r}, which no case has. {hint}")

    kept = {}
    for case_id, label in labels.items():
        name = merged.get(label_key(label), label)
        if label_key(label) not in dropped and label_key(name) not in dropped:
            kept[case_id] = name
    if len(kept) < len(labels):
        problems.notes.append(
            f"data.drop_classes leaves out {len(labels) - len(kept):,} of {len(labels):,} cases."
        )
    return kept


def check_classes(task: Task, case_count: int, source: Path, settings: DataConfig) -> None:
    classes = task.classes
    if len(classes) < 2:
        raise UserError(f"{source} has one class, {classes[0]!r}. Training needs two or more.")
    if len(classes) > max(20, case_count // 2):
        raise UserError(
            f"{source}: {settings.label_column} has {len(classes):,} values, too many for classes."
        )


def check_learnable(
    task: Task,
    cases: Sequence[Case],
    training: Sequence[Case],
    source: Path,
    settings: DataConfig,
    problems: Problems,
) -> None:
    """A class that cannot be learned is usually a mistyped label."""
    patients = {case.patient for case in cases}
    if len(patients) == 1 and None not in patients:
        raise UserError(
            f"Every case in {source} has the patient {patients.pop()!r}, so none can be held out. "
            "If that is an anonymiser's placeholder, add a patient column to labels.csv."
        )
    if not training:
        raise UserError(f"{source} has no training cases.")
    counts = task.class_counts([case.label for case in cases])
    training_counts = task.class_counts([case.label for case in training])
    expects_several = len(task.classes) > 2 and counts.max() > 2 and not settings.classes

    def mistyped(number: int, cause: str) -> str:
        first = next(case for case in cases if task.class_counts([case.label])[number])
        remedy = "Correct it, or use data.merge_classes or data.drop_classes."
        return f"{first.where}: unknown label {task.classes[number]!r}: {cause}. {remedy}"

    for number, name in enumerate(task.classes):
        if not counts[number]:
            problems.errors.append(f"data.classes names {name!r}, which no case in {source} has.")
        elif not training_counts[number]:
            problems.errors.append(mistyped(number, "no training case has it"))
        elif counts[number] == 1 and expects_several:
            keep = "To keep a class of one case, list the classes in data.classes."
            problems.errors.append(f"{mistyped(number, 'no other case has it')} {keep}")

"""From the labels that a folder has to the classes that a model learns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from vcc_jax.cases.case import Case
from vcc_jax.cases.findings import choose_findings, read_findings
from vcc_jax.cases.label_names import is_negative, label_key, merged_labels, spelling, usual_labels
from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some, suggest
from vcc_jax.tables import column_key
from vcc_jax.tasks.choice import choose_task
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.task import Label, Task

UNKNOWN_LABEL = -1  # Of a case whose label is in error. Its files are still checked.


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
    return 0 if is_negative(classes[1]) and not is_negative(classes[0]) else 1


def negative_classes(classes: Sequence[str], positive: int | None) -> list[bool]:
    """Of two classes, the one that is not positive. Of more, any with a name such as "normal"."""
    if positive is not None:
        return [index != positive for index in range(2)]
    return [is_negative(name) for name in classes]


def assign_labels(
    listing: Listing, settings: DataConfig, trained: Sequence[str] | Task | None, problems: Problems
) -> tuple[Task, dict[str, Label]]:
    """The task, and by id the label of each entry that is not dropped. `trained` is a run's task, or its classes."""
    classes: tuple[str, ...] | None
    if isinstance(trained, Task):
        classes, has_findings = trained.classes, trained.is_multi_label
    else:
        classes, has_findings = tuple(trained) if trained else None, None
    findings = choose_findings(listing, settings, classes, has_findings, problems)
    if findings:
        return MultiLabel(tuple(findings)), read_findings(listing, findings, settings, problems)
    classes, labels = _read_classes(listing, settings, classes, problems)
    if isinstance(trained, Task):
        return type(trained)(classes, positive_index(classes, settings)), labels
    # A column's own name may hold a comma.
    one_column = replace(settings, label_column="label")
    return choose_task(one_column, classes, positive_index(classes, settings)), labels


def _read_classes(
    listing: Listing, settings: DataConfig, classes: Sequence[str] | None, problems: Problems
) -> tuple[tuple[str, ...], dict[str, Label]]:
    written = _merge_and_drop(listing, settings, problems, strict=classes is None)
    if not written:
        raise UserError(
            f"No case of {listing.source} is left with a label. Check data.label_column and data.drop_classes."
        )
    found = usual_labels(written.values(), problems)
    if classes is None:
        classes = _choose_classes(found, listing, settings)
        if set(map(label_key, classes)) == {"-1", "0", "1"} and not settings.classes and not settings.ordinal:
            problems.warnings.append(
                "-1 is a class of its own. If it means uncertain, leave it out with data.drop_classes=-1."
            )

    numbers = {label_key(name): number for number, name in enumerate(classes)}
    if set(numbers) == set(map(str, range(len(listing.class_order)))):  # The paper's numbers for its classes.
        numbers |= {label_key(name): numbers[str(number)] for number, name in enumerate(listing.class_order)}
    labels: dict[str, Label] = {
        name: numbers.get(label_key(label), UNKNOWN_LABEL) for name, label in written.items()
    }

    unknown: dict[str, list[Entry]] = {}
    for entry in listing.entries:
        if labels.get(entry.id) == UNKNOWN_LABEL:
            unknown.setdefault(written[entry.id], []).append(entry)
    problems.errors += [_unknown_label(label, own, classes, settings) for label, own in unknown.items()]
    return tuple(classes), labels


def _choose_classes(found: Sequence[str], listing: Listing, settings: DataConfig) -> list[str]:
    """Of two classes, the positive one comes second. Grades run from the lowest to the highest."""
    if settings.classes:
        classes = list(settings.classes)
    elif settings.ordinal:
        classes = _by_value(found, listing)
    else:
        classes = _in_order(found, listing.class_order)
    if len(set(map(label_key, classes))) < len(classes):
        raise UserError(f"data.classes names a class twice: {some(classes)}.")
    if settings.positive_class is not None and len(classes) > 2:
        raise UserError(
            f"data.positive_class needs two classes, and there are {len(classes)}: {some(classes)}."
        )
    if positive_index(classes, settings) == 0 and not settings.ordinal:
        classes.reverse()
    return classes


def _by_value(grades: Sequence[str], listing: Listing) -> list[str]:
    try:
        values = {name: float(name.replace(",", ".")) for name in grades}
    except ValueError:
        raise UserError(
            f"data.ordinal needs the order of the grades in {listing.source} ({some(sorted(grades))}). "
            "List them from the lowest to the highest in data.classes."
        ) from None
    return sorted(grades, key=values.__getitem__)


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
    column, columns = column_key(settings.label_column), listing.column_names()
    if column not in columns:
        raise UserError(
            f"{listing.source} has no column {settings.label_column!r}. "
            f"Name the one that holds the labels with data.label_column. {suggest(column, columns)}"
        )
    merged = merged_labels(settings)

    def meaning(cell: str) -> str:
        return label_key(merged.get(label_key(cell), cell))

    cells = listing.cells(settings.label_column, meaning, problems)
    labels = {entry.id: spelling(cell) for entry, cell in zip(listing.entries, cells, strict=True)}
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
    unlabelled = set(listing.unlabelled) - set(map(label_key, settings.classes))
    labelled = {case_id: name for case_id, name in kept.items() if label_key(name) not in unlabelled}
    if len(labelled) < len(kept):
        how = " or ".join(f"{cell} (uncertain)" if cell else "empty" for cell in sorted(unlabelled))
        problems.notes.append(
            f"Cases whose {settings.label_column} is {how} are left out ({len(kept) - len(labelled):,})."
        )
    return labelled


def check_classes(task: Task, case_count: int, source: Path, settings: DataConfig) -> None:
    classes = task.classes
    if task.is_multi_label:
        return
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
    if isinstance(task, MultiLabel):
        _check_findings(task, training, problems)
        return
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


def _check_findings(task: MultiLabel, training: Sequence[Case], problems: Problems) -> None:
    """A part of a public set often lacks a rare finding, so that stops training only if none is left."""
    labels = [case.label for case in training]
    counts = zip(task.classes, task.class_counts(labels), task.absent_counts(labels), strict=True)
    if one_sided := [name for name, present, absent in counts if not (present and absent)]:
        report = problems.errors if len(one_sided) == len(task.classes) else problems.warnings
        report.append(
            f"Findings that cannot be learned, because training lacks cases with them or cases known to be "
            f"without: {some(one_sided)}. If an empty cell means absent, "
            """give 'data.merge_classes={"0": [""]}'."""
        )

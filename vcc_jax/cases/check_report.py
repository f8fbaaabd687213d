"""Counts and every problem of a data folder, before any training."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from vcc_jax.cases.case import SPLITS, Case
from vcc_jax.cases.catalogue import read_catalogue
from vcc_jax.cases.data_warnings import find_data_warnings
from vcc_jax.configuration.schema import DataConfig, DataSource
from vcc_jax.files import local_path
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.ordinal import Ordinal
from vcc_jax.tasks.task import Task


class CheckReport(TypedDict):
    """Plain JSON values."""

    layout: str | None
    cases: int
    with_gaze: int
    with_mask: int
    patients: int
    bit_depth: int | None
    task: str  # single_label, ordinal or multi_label.
    classes: dict[str, int]  # For findings, the cases that have each.
    unknown: dict[str, int]  # For findings, the cases in which each is unknown.
    positive_class: str | None
    gaze_by_class: dict[str, int]
    splits: dict[str, int]  # As the folder assigns the cases.
    used: dict[str, dict[str, int]]  # As training would use them, by split and class.
    fixations: int
    off_image_share: float | None
    readers: list[str]
    notes: list[str]
    errors: list[str]  # These stop training.
    problems: list[str]  # The errors, followed by the warnings.


def check_data(data: Path | str, settings: DataSource = None) -> CheckReport:
    """Decodes every image, and reports what it finds. `settings` is `config.data`, or some of its keys."""
    catalogue = read_catalogue(local_path(data), DataConfig.of(settings))
    task, listed, problems = catalogue.task, catalogue.listed, catalogue.problems

    def by_class(cases: Iterable[Case]) -> dict[str, int]:
        counts = task.class_counts([case.label for case in cases])
        return dict(zip(task.classes, map(int, counts), strict=True))

    used_split = {case.id: case.split for case in catalogue.cases}
    splits = Counter(case.split or used_split.get(case.id) for case in listed)
    gaze = [case.fixations for case in listed if case.fixations]
    fixations = sum(map(len, gaze))
    off_image = sum(int((~own.on_image).sum()) for own in gaze)
    return {
        "layout": catalogue.layout or None,
        "cases": len(listed),
        "with_gaze": sum(case.has_gaze for case in listed),
        "with_mask": sum(case.mask is not None for case in listed),
        "patients": len({case.patient for case in listed if case.patient}),
        "bit_depth": catalogue.bit_depth,
        "task": task.kind,
        "classes": by_class(listed),
        "unknown": _unknown_counts(task, listed),
        "positive_class": task.positive_class,
        "gaze_by_class": by_class(case for case in listed if case.has_gaze),
        "splits": {split: splits[split] for split in SPLITS if splits[split]},
        "used": {
            split: by_class(case for case in catalogue.cases if case.split == split) for split in SPLITS
        },
        "fixations": fixations,
        "off_image_share": off_image / fixations if fixations else None,
        "readers": sorted({name for own in gaze for name in own.reader} - {""}),
        "notes": problems.notes,
        "errors": problems.errors,
        "problems": problems.errors + problems.warnings + find_data_warnings(catalogue),
    }


def _unknown_counts(task: Task, cases: Sequence[Case]) -> dict[str, int]:
    if not isinstance(task, MultiLabel):
        return {}
    labels = [case.label for case in cases]
    counts = len(labels) - task.class_counts(labels) - task.absent_counts(labels)
    return dict(zip(task.classes, map(int, counts), strict=True))


def format_check(report: CheckReport) -> str:
    """The report as text."""
    lines = []
    if report["cases"]:
        lines += [
            f"Layout: {report['layout']}",
            f"{report['cases']:,} readable cases, {report['with_gaze']:,} with gaze, "
            f"{report['with_mask']:,} with a mask, {report['patients']:,} known patients.",
            "",
            *_class_table(report),
            "",
        ]
    if report["fixations"]:
        readers = f", by {len(report['readers']):,} readers" if len(report["readers"]) > 1 else ""
        lines.append(
            f"{report['fixations']:,} fixations{readers}; {report['off_image_share']:.1%} off the image."
        )
    lines += report["notes"]
    errors, warnings = report["errors"], report["problems"][len(report["errors"]) :]
    lines += [f"Warning: {warning}" for warning in warnings] + [f"Error: {error}" for error in errors]
    if errors:
        lines.append("Training will not start until the errors are put right.")
    else:
        lines.append("Nothing stops training." if warnings else "No problems.")
    return "\n".join(lines)


def _class_table(report: CheckReport) -> list[str]:
    if report["unknown"]:
        rows = [["finding", "present", "absent", "unknown", "with gaze", *SPLITS]]
    else:
        rows = [
            ["grade" if report["task"] == Ordinal.kind else "class", "cases", "share", "with gaze", *SPLITS]
        ]
    for name, count in list(report["classes"].items())[:50]:
        title = f"{name} (positive)" if name == report["positive_class"] else name
        if (unknown := report["unknown"].get(name)) is None:
            rest = [f"{count / report['cases']:.0%}"]
        else:
            rest = [f"{report['cases'] - count - unknown:,}", f"{unknown:,}"]
        used = [f"{report['used'][split][name]:,}" for split in SPLITS]
        rows.append([title, f"{count:,}", *rest, f"{report['gaze_by_class'][name]:,}", *used])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]

"""Counts and every problem of a data folder, before any training."""

from collections import Counter
from pathlib import Path
from typing import Any

from vcc_jax.cases.case import SPLITS
from vcc_jax.cases.catalogue import read_catalogue
from vcc_jax.cases.data_warnings import find_hazards
from vcc_jax.cases.labels import positive_index
from vcc_jax.configuration.data_settings import settle
from vcc_jax.files import local_path


def check_data(data: Path | str, settings: Any = None) -> dict[str, Any]:
    """Decodes every image and reports as plain JSON values. `settings` is `config.data`, or some of its keys.

    `problems` lists everything found; `errors` is the part of it that stops training. `splits` counts
    cases as the folder assigns them, and `used` as training would, by split and class.
    """
    settings = settle(settings)
    catalogue = read_catalogue(local_path(data), settings)
    classes, listed, problems = catalogue.classes, catalogue.listed, catalogue.problems
    used_split = {case.id: case.split for case in catalogue.cases}
    splits = Counter(case.split or used_split.get(case.id) for case in listed)
    used = Counter((case.split, case.label) for case in catalogue.cases)
    labels, gazed = (
        Counter(case.label for case in listed),
        Counter(case.label for case in listed if case.has_gaze),
    )
    gaze = [own for case in listed if (own := catalogue.sources[case.id].fixations)]
    fixations = sum(map(len, gaze))
    positive = positive_index(classes, settings)
    return {
        "layout": catalogue.layout or None,
        "cases": len(listed),
        "with_gaze": gazed.total(),
        "with_mask": sum(catalogue.sources[case.id].entry.mask is not None for case in listed),
        "patients": len({case.patient for case in listed if case.patient}),
        "bit_depth": catalogue.bit_depth,
        "classes": {name: labels[label] for label, name in enumerate(classes)},
        "positive_class": None if positive is None else classes[positive],
        "gaze_by_class": {name: gazed[label] for label, name in enumerate(classes)},
        "splits": {split: splits[split] for split in SPLITS if splits[split]},
        "used": {split: {name: used[split, label] for label, name in enumerate(classes)} for split in SPLITS},
        "fixations": fixations,
        "off_image_share": sum(int((~own.on_image).sum()) for own in gaze) / fixations if fixations else None,
        "readers": sorted({name for own in gaze for name in own.reader} - {""}),
        "notes": problems.notes,
        "errors": problems.errors,
        "problems": problems.errors + problems.warnings + find_hazards(catalogue),
    }


def format_check(report: dict[str, Any]) -> str:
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


def _class_table(report: dict[str, Any]) -> list[str]:
    rows = [["class", "cases", "share", "with gaze", *SPLITS]]
    for name, count in list(report["classes"].items())[:50]:
        title = f"{name} (positive)" if name == report["positive_class"] else name
        used = (f"{report['used'][split][name]:,}" for split in SPLITS)
        rows.append(
            [
                title,
                f"{count:,}",
                f"{count / report['cases']:.0%}",
                f"{report['gaze_by_class'][name]:,}",
                *used,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]

"""What a folder of the reading station adds to its labels.csv."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vcc_jax.cases.case import Problems
from vcc_jax.cases.label_names import label_key
from vcc_jax.cases.layouts.listing import Listing, find_file
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.tables import column_key, read_table
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.single_label import Ordinal

READER_LABEL = "reader_label"


def reader_column(finding: str) -> str:
    """The column with the readers' vote on a finding."""
    return f"reader_{finding}"


def _question(folder: Path) -> tuple[str, Sequence[str]] | None:
    """The kind of task that readers were given, and its classes. None in any other folder."""
    if not (path := find_file(folder, "station.json")):
        return None
    try:
        setup = json.loads(path.read_bytes())
        return setup.get("task", ""), setup.get("classes", ())
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def report_ties(listing: Listing, settings: DataConfig, problems: Problems) -> None:
    """Reports images whose readers tie. They have no `reader_label`, and no row unless the data labels them."""
    folder = listing.source.parent
    if not (question := _question(folder)) or not (answers := find_file(folder, "answers.csv")):
        return
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for row in read_table(answers, ("id", "before"), optional=()).rows():
        votes[row["id"]][row["before"]] += 1
    column = column_key(settings.label_column)
    if column == READER_LABEL:
        listing.unlabelled = ("",)
    if question[0] == MultiLabel.kind:
        column = column if column == READER_LABEL else "label"
        tied = [name for name, own in votes.items() if len(own) > 1]  # Without a label, on every finding.
    else:
        tied = [name for name, own in votes.items() if list(own.values()).count(max(own.values())) > 1]
    labelled = {entry.id for entry in listing.entries if entry.columns.get(column)}
    if left_out := sorted(set(tied) - labelled):
        problems.warnings.append(
            f"Images left out because their readers tie ({len(left_out):,}): {some(left_out)}. "
            "One more reading breaks a tie."
        )


def with_task(listing: Listing, settings: DataConfig, problems: Problems, for_training: bool) -> DataConfig:
    """The settings with which findings and grades mean what they meant to the readers."""
    question = _question(listing.source.parent) if listing.source.is_file() else None
    if not question or column_key(settings.label_column) not in ("label", READER_LABEL):
        return settings
    kind, classes = question
    if kind == MultiLabel.kind:
        return _with_findings(listing, settings, classes, problems)
    if kind == Ordinal.kind and for_training:
        return _with_grades(listing, settings, classes, problems)
    return settings


def _with_findings(
    listing: Listing, settings: DataConfig, findings: Sequence[str], problems: Problems
) -> DataConfig:
    """The settings that read the findings' own columns, because a list of names cannot say that one is unknown."""
    of_readers = column_key(settings.label_column) == READER_LABEL
    tied = []
    for entry in listing.entries:
        entry.columns.pop("label", None)
        if of_readers:
            for name in findings:
                entry.columns[column_key(name)] = entry.columns.get(column_key(reader_column(name)), "")
        if 0 < sum(not entry.columns.get(column_key(name)) for name in findings) < len(findings):
            tied.append(entry.id)
    if tied:
        problems.warnings.append(
            f"Images with a finding that counts as unknown because their readers tie ({len(tied):,}): {some(tied)}."
        )
    listing.findings = findings
    return replace(settings, label_column="label")


def _with_grades(
    listing: Listing, settings: DataConfig, grades: Sequence[str], problems: Problems
) -> DataConfig:
    # With any of these keys, the user asks another question.
    if settings.classes or settings.merge_classes or settings.positive_class:
        return settings
    dropped = set(map(label_key, settings.drop_classes))
    kept = tuple(grade for grade in grades if label_key(grade) not in dropped)
    problems.notes.append(f"The classes are grades, in the order that readers were given: {some(kept, 20)}.")
    return replace(settings, ordinal=True, classes=kept)

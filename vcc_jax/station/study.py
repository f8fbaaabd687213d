"""The images to read, the question to answer, and the labels that the data already has."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vcc_jax.cases.findings import choose_findings, read_findings
from vcc_jax.cases.gaze_import import find_images
from vcc_jax.cases.label_names import label_key, spelling
from vcc_jax.cases.labels import UNKNOWN_LABEL, assign_labels
from vcc_jax.cases.layouts.detect import read_listing
from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, suggest
from vcc_jax.records.bit_depth import with_bit_depth
from vcc_jax.station.question import ABSENT, PRESENT, Cells, Question
from vcc_jax.tables import column_key
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.single_label import SingleLabel


@dataclass(frozen=True)
class Study:
    entries: Sequence[Entry]
    question: Question
    shuffle: bool = True
    bit_depth: int | None = None
    known: Mapping[str, Cells] = field(default_factory=dict)  # By id, the data's own answers.

    @property
    def classes(self) -> tuple[str, ...]:
        return self.question.classes

    def order_for(self, reader: str) -> list[Entry]:
        """Each reader's own lasting order. A folder's order often gives the classes away."""
        if not self.shuffle:
            return list(self.entries)
        return sorted(
            self.entries, key=lambda entry: hashlib.sha256(ascii((reader, entry.id)).encode()).digest()
        )


def read_study(
    data: Path,
    question: Question | None,
    *,
    ordinal: bool,
    label_column: str | None,
    of_run: DataConfig,
    shuffle: bool,
) -> Study:
    """Without a `question`, the answers are the labels that the folder has.

    `of_run` says how a run read its labels and images. Without a bit depth, the images decide.
    """
    listing = _list_images(data, label_column)
    settings = _label_settings(listing, label_column, of_run)
    findings = choose_findings(listing, settings, None, None, Problems())  # Gives each finding a column.
    if question is None:
        question = _question_of_labels(listing, settings, findings, ordinal)
    if question.is_multi_label:
        known = _known_findings(listing, settings, question)
    else:
        known = _known_classes(listing, settings, question)
    images = [entry.image for entry in listing.entries]
    bit_depth = with_bit_depth(DataConfig(bit_depth=of_run.bit_depth), images).bit_depth
    return Study(listing.entries, question, shuffle, bit_depth, known)


def _list_images(data: Path, label_column: str | None) -> Listing:
    try:
        listing = read_listing(data, DataConfig(label_column=label_column or "label"), Problems())
    except UserError:  # Images can be read without labels.
        listing = Listing("images", data, find_images(data))
    first: dict[str, Entry] = {}
    for entry in listing.entries:
        if (other := first.setdefault(entry.id, entry)) is not entry:
            raise UserError(f"{entry.where}: duplicate id {entry.id!r}, also in {other.where}.")
        if not entry.image.is_file():
            raise UserError(f"{entry.where}: there is no image {entry.image}.")
    return listing


def _label_settings(listing: Listing, label_column: str | None, of_run: DataConfig) -> DataConfig:
    columns = listing.column_names()
    if label_column and column_key(label_column) not in columns:
        raise UserError(f"{listing.source} has no column {label_column!r}. {suggest(label_column, columns)}")
    settings = DataConfig(merge_classes=of_run.merge_classes, drop_classes=of_run.drop_classes)
    column = label_column or of_run.label_column
    return replace(settings, label_column=column) if column_key(column) in columns else settings


def _question_of_labels(
    listing: Listing, settings: DataConfig, findings: Sequence[str], ordinal: bool
) -> Question:
    if findings and not ordinal:
        return Question.checked(findings, MultiLabel.kind)
    labels = (entry.columns.get(column_key(settings.label_column), "") for entry in listing.entries)
    classes = sorted({label_key(name): spelling(name) for name in labels if label_key(name)}.values())
    if not classes:
        raise UserError(f"{listing.source} has no labels. Name the answers, as in --classes normal,abnormal.")
    return Question.of_grades(classes) if ordinal else Question.checked(classes, SingleLabel.kind)


def _known_classes(listing: Listing, settings: DataConfig, question: Question) -> dict[str, Cells]:
    """None is known if the data has other classes, since readers are then asked another question."""
    column, known = column_key(settings.label_column), dict[str, Cells]()
    if column not in listing.column_names():
        return {}
    try:
        _, labels = assign_labels(listing, settings, question.task, Problems())
    except UserError:  # No case has a label.
        return {}
    for entry in listing.entries:
        if (label := labels.get(entry.id)) is None:
            continue
        if label != UNKNOWN_LABEL:
            known[entry.id] = [question.task.name_of(label)]
        elif label_key(entry.columns.get(column, "")):
            return {}
    return known


def _known_findings(listing: Listing, settings: DataConfig, question: Question) -> dict[str, Cells]:
    """A finding that the data does not list is unknown, not absent."""
    of_findings = DataConfig(merge_classes=settings.merge_classes)
    try:
        labels = read_findings(listing, question.classes, of_findings, Problems())
    except UserError:  # It has none of them.
        return {}
    cells = {0: ABSENT, 1: PRESENT}
    return {
        case: [cells.get(state, "") for state in question.task.encode(label).tolist()]
        for case, label in labels.items()
    }

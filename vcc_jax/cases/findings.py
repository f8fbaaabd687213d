"""Labels that are several findings, each present, absent or unknown."""

import re
from collections import Counter
from collections.abc import Sequence

from vcc_jax.cases.label_names import label_key, merged_labels, names_no_finding, spelling, usual_labels
from vcc_jax.cases.layouts.listing import Entry, Listing
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some, suggest
from vcc_jax.tables import column_key
from vcc_jax.tasks.multi_label import UNKNOWN
from vcc_jax.tasks.task import Label

_JOINER = re.compile(r"\s*\|\s*")
_UNCERTAIN = ("-1", "u", "uncertain")
_STATES = {
    **dict.fromkeys(("1", "true", "yes", "y", "present", "positive"), 1),
    **dict.fromkeys(("0", "false", "no", "n", "absent", "negative"), 0),
    **dict.fromkeys(("", "unknown", *_UNCERTAIN), UNKNOWN),
}


def choose_findings(
    listing: Listing,
    settings: DataConfig,
    trained: Sequence[str] | None,
    has_findings: bool | None,
    problems: Problems,
) -> Sequence[str]:
    """The findings to learn, or none if each case has one class.

    `trained` are a run's classes, and `has_findings` says whether those are findings, where that is known.
    Findings that the rows name, as in `Edema|Mass`, become columns of 0 and 1 here.
    """
    columns = listing.column_names()
    key = column_key(settings.label_column)
    source = key if key in columns else "label"
    rows = [row for entry in listing.entries for row in entry.rows]
    is_joined = any(_JOINER.search(row.columns.get(source, "")) for row in rows)
    is_joined |= listing.joins_findings and _is_copy_of_label(source, rows)

    if has_findings and trained:
        wanted = trained
    elif key in columns:
        is_list = is_joined and has_findings is None
        wanted = (trained or settings.classes or _named_findings(rows, source, problems)) if is_list else ()
    elif key == "label":
        wanted = (trained or settings.classes or listing.findings) if listing.findings else ()
    else:
        wanted = settings.label_columns
    if len(set(map(column_key, wanted))) < len(wanted):
        raise UserError(f"A finding is named twice: {some(wanted)}.")

    if absent := [name for name in wanted if column_key(name) not in columns]:
        named = _named_findings(rows, source, Problems())
        unknown = [name for name in absent if label_key(name) not in map(label_key, named)]
        if unknown and (trained is None or not named or (unknown == absent and not is_joined)):
            hint = suggest(unknown[0], {*columns, *named})
            raise UserError(f"{listing.source} has no column or finding {unknown[0]!r}. {hint}")
        if unknown:
            problems.warnings.append(
                f"No row of {listing.source.name} names {some(unknown)}: no case has it."
            )
        for entry in listing.entries:
            _add_columns(entry, source, absent)
    is_one_column = len(wanted) == 1 and column_key(wanted[0]) == key
    return () if is_one_column and not has_findings else wanted


def _is_copy_of_label(column: str, rows: Sequence[Entry]) -> bool:
    return all(row.columns.get(column) == row.columns.get("label") for row in rows)


def _named_findings(rows: Sequence[Entry], column: str, problems: Problems) -> list[str]:
    names = (spelling(name) for row in rows for name in _JOINER.split(row.columns.get(column, "")))
    return sorted(
        (name for name in usual_labels(names, problems) if not names_no_finding(name)), key=str.casefold
    )


def _add_columns(entry: Entry, source: str, findings: Sequence[str]) -> None:
    """An image has what any of its rows names. If none names anything, all is unknown."""
    named = {label_key(name) for row in entry.rows for name in _JOINER.split(row.columns.get(source, ""))} - {
        ""
    }
    cells = {column_key(name): str(int(label_key(name) in named)) if named else "" for name in findings}
    for row in entry.rows:
        row.columns |= cells


def read_findings(
    listing: Listing, findings: Sequence[str], settings: DataConfig, problems: Problems
) -> dict[str, Label]:
    """By id, the label of each entry of which anything is known."""
    for key in ("ordinal", "drop_classes", "positive_class"):
        if getattr(settings, key):
            raise UserError(
                f"data.{key} needs one class a case, but the labels are {len(findings)} findings."
            )
    if settings.classes and list(map(label_key, settings.classes)) != list(map(label_key, findings)):
        raise UserError("data.label_column already names the findings, so leave out data.classes.")
    merged = merged_labels(settings)
    if unclear := [name for name in settings.merge_classes if label_key(name) not in _STATES]:
        raise UserError(
            f"For findings, data.merge_classes merges cells into 1, 0 or unknown, not {unclear[0]!r}."
        )

    states = []
    uncertain = 0
    for finding in findings:
        keys = [label_key(cell) for cell in listing.cells(finding, label_key, problems)]
        keys = [label_key(merged.get(key, key)) for key in keys]
        counts = Counter(keys)
        uncertain += sum(counts[key] for key in _UNCERTAIN)
        if others := counts.keys() - _STATES.keys():
            key = min(others, key=keys.index)
            problems.errors.append(
                f"{listing.entries[keys.index(key)].where}: {finding} is {key!r}. A finding is 1, 0, or empty "
                "if it is unknown; data.merge_classes can translate other values."
            )
        states.append([_STATES.get(key, UNKNOWN) for key in keys])
    if uncertain:
        problems.notes.append(
            f"{uncertain:,} uncertain labels count as unknown; "
            """'data.merge_classes={"1": [-1]}' counts them as present."""
        )

    labels = zip(listing.entries, zip(*states, strict=True), strict=True)
    known: dict[str, Label] = {entry.id: label for entry, label in labels if set(label) != {UNKNOWN}}
    if not known:
        raise UserError(f"{listing.source}: every cell of {some(findings)} is unknown.")
    if left_out := len(listing.entries) - len(known):
        problems.notes.append(f"Cases whose findings are all unknown are left out ({left_out:,}).")
    return known

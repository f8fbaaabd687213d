"""Tables in a folder that has no labels.csv. One of them may hold the labels, or the patients."""

from collections.abc import Sequence
from pathlib import Path

from vcc_jax import tables
from vcc_jax.cases.layouts.folder_names import words
from vcc_jax.cases.layouts.gaze_files import holds_gaze
from vcc_jax.cases.layouts.label_roles import IMAGE, LABEL, PATIENT, chosen_columns
from vcc_jax.cases.layouts.label_table import read_label_table
from vcc_jax.cases.layouts.listing import Entry, Listing, loose
from vcc_jax.cases.problems import Problems
from vcc_jax.column_roles import assign_roles, bare_name
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.imaging.reading import image_id
from vcc_jax.tables import Table


def read_tables(folder: Path, settings: DataConfig) -> list[Table]:
    """Those that could list images. Kaggle's sample submissions have every column, but invented labels."""
    found = []
    for path in sorted(folder.iterdir()):
        is_table = path.suffix.lower() in tables.SUFFIXES and not path.name.startswith((".", "~$"))
        if is_table and not holds_gaze(path) and "submission" not in words(path.stem):
            try:
                found.append(read_label_table(path, chosen_columns(settings)[0]))
            except UserError:
                continue  # Nothing says that this file is meant to be read.
    return found


def named_by_keys(found: Sequence[Table], settings: DataConfig) -> list[Table]:
    """The tables with the columns that the settings name for the image or the label."""
    named = [settings.columns[role] for role in ("image", "label") if role in settings.columns]
    if settings.label_column not in ("label", "image"):
        named += settings.label_columns
    fitting = [table for table in found if set(map(bare_name, named)) <= set(map(bare_name, table.header))]
    return (with_labels(fitting) or fitting) if named else []


def with_labels(found: Sequence[Table]) -> list[Table]:
    return [table for table in found if any(map(LABEL.resembles, table.header))]


def advice(found: Sequence[Table]) -> str:
    paths = [str(table.path) for table in with_labels(found) or found]
    return f"The likely label table is {' or '.join(paths[:4])}. Give that file in place of the folder."


def compare_with_folders(
    listing: Listing, found: Sequence[Table], settings: DataConfig, problems: Problems
) -> None:
    """Refuses class folders that a table contradicts, and takes the patients from one that agrees."""
    chosen = {role: column for role, column in settings.columns.items() if role == "patient"}
    for table in found:
        rows = _rows_by_entry(table, listing.entries)
        if not rows:
            continue
        labels = [table.text(column) for column in table.header if LABEL.fits(column)]
        if labels and not any(_agrees(cells, rows) for cells in labels):
            classes = sorted({entry.columns["label"] for entry in listing.entries})
            raise UserError(
                f"{table.path} gives the images other classes than their folders ({some(classes, 4)}). "
                f"{advice([table])} If the folders are right, move the table away."
            )
        if column := assign_roles(table, [PATIENT], chosen).get("patient"):
            patients = table.text(column)
            for entry, row in rows:
                entry.columns["patient"] = patients[row]
            problems.notes.append(f"The patients are the column {column!r} of {table.path.name}.")
        if not labels:
            problems.warnings.append(
                f"The classes are the folders, although {table.path.name} lists the images too. "
                "If it holds the labels, give that file in place of the folder."
            )


def _rows_by_entry(table: Table, entries: Sequence[Entry]) -> list[tuple[Entry, int]]:
    """The row of each entry that the table names by a file name of its own."""
    by_name: dict[str, Entry | None] = {}
    for entry in entries:
        name = image_id(loose(entry.image.name))
        by_name[name] = None if name in by_name else entry
    best: list[tuple[Entry, int]] = []
    for column, cells in zip(table.header, table.cells, strict=True):
        if IMAGE.fits(column) or column == table.header[0]:
            named = (by_name.get(image_id(loose(cell))) for cell in cells.tolist())
            best = max(best, [(entry, row) for row, entry in enumerate(named) if entry], key=len)
    return best


def _agrees(cells: Sequence[str], rows: Sequence[tuple[Entry, int]]) -> bool:
    """Whether each label lies in one folder, and each folder is needed. Folders may merge grades."""
    pairs = {(cells[row], entry.columns["label"]) for entry, row in rows}
    labels, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
    return len(pairs) == len(labels) and (len(folders) > 1 or len(labels) == 1)

"""A table with a row for each image, or several: labels.csv, and the tables of public sets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vcc_jax.cases.layouts import public_tables
from vcc_jax.cases.layouts.folder_names import splits_in
from vcc_jax.cases.layouts.gaze_files import attach_gaze_file
from vcc_jax.cases.layouts.image_finder import ImageFinder
from vcc_jax.cases.layouts.label_roles import IMAGE, chosen_columns, roles_for
from vcc_jax.cases.layouts.listing import Entry, Listing, path_id, read_split, report_absent
from vcc_jax.cases.layouts.public_tables import PublicTable
from vcc_jax.cases.layouts.readings import report_ties
from vcc_jax.cases.patients import patient_key
from vcc_jax.cases.problems import Problems
from vcc_jax.column_roles import Columns, assign_roles, bare_name
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.imaging.reading import image_id
from vcc_jax.tables import Table, column_key, read_table

_NO_FILE = ("", "na", "n/a", "nan", "none", "null", "-")


def read(folder: Path, paths: Sequence[Path], settings: DataConfig, problems: Problems) -> Listing:
    """The images lie in `folder` or below it. Only a public set has several tables."""
    chosen = chosen_columns(settings)[0]
    tables = [read_label_table(path, chosen) for path in paths]
    public = public_tables.by_header(tables[0].header)
    roles = [_assign(table, public, chosen, settings) for table in tables]
    _report_roles(roles[0], settings, problems)

    names = [name for columns in roles for name in columns.table.text(columns["image"])]
    finder = ImageFinder(folder, names)
    entries = [entry for columns in roles for entry in _entries(columns, finder, public, problems)]
    if public:
        report_absent(paths[0], dict.fromkeys(names), {entry.columns["image"] for entry in entries}, problems)
    if "id" not in roles[0]:
        _tell_namesakes_apart(entries, folder)

    listing = Listing(paths[0].name, paths[0], _one_for_each_image(entries, problems))
    if public:
        public.describe(listing, folder, problems)
    elif column_key(roles[0]["image"]) == "image":
        _refuse_copied_rows(listing, problems)
    report_ties(listing, settings, problems)
    attach_gaze_file(listing, folder, settings, problems)
    return listing


def read_label_table(path: Path, chosen: Mapping[str, str]) -> Table:
    def names_images(column: str) -> bool:
        if "image" in chosen:
            return bare_name(column) == bare_name(chosen["image"])
        return IMAGE.fits(column) or public_tables.names_images(column)

    return read_table(path, sought=[names_images])


def _assign(
    table: Table, public: PublicTable | None, chosen: Mapping[str, str], settings: DataConfig
) -> Columns:
    named = [name for name in (settings.label_column, *settings.label_columns) if name in table]
    for name in named:
        table.array(name)  # Refuses two different columns of one name.
    # Those who need no labels, such as the reading station, name the image as the label.
    finds_label = settings.label_column == "label" or not (named or settings.label_column == "image")
    return assign_roles(
        table, roles_for(table, finds_label), {**(public.columns if public else {}), **chosen}
    )


def _report_roles(columns: Columns, settings: DataConfig, problems: Problems) -> None:
    if settings.label_column != "label":
        columns = replace(columns, filled=columns.filled | {"label": settings.label_column})
    problems.notes += columns.notes()
    if "patient" in columns.left and "patient" not in columns:
        problems.warnings.append(
            f"No column of {columns.table.path.name} is taken as the patient. If cases that share a value of "
            f"{columns.left['patient'][0]!r} belong in one split, name it with data.columns.patient."
        )


def _entries(
    columns: Columns, finder: ImageFinder, public: PublicTable | None, problems: Problems
) -> list[Entry]:
    table, entries = columns.table, []
    table_split = min(splits_in([table.path.stem]), default="")
    unused = [role for role in ("patient", "domain", "id", "split") if role not in columns]
    for number, written in enumerate(table.rows()):
        where = table.where(number)
        row = {name: cell for name, cell in written.items() if name not in unused}
        row |= {role: written[column_key(column)] for role, column in columns.filled.items()}
        split = read_split(row.get("split", ""), where, problems)
        if not row["image"]:
            problems.errors.append(f"{where}: the image is empty.")
            continue
        try:
            image = finder.find(row["image"], split or table_split)
        except UserError as error:
            problems.errors.append(f"{where}: {error}")
            continue
        if public and not image:
            continue
        mask, gaze_map = (
            finder.as_written(row[role]) if role in columns and row[role].casefold() not in _NO_FILE else None
            for role in ("mask", "gaze_map")
        )
        name = row.get("id") or image_id(row["image"])
        split = split or (public.splits.get(table.path.name, "") if public else "")
        entries.append(
            Entry(name, image or finder.as_written(row["image"]), where, row, split, mask, gaze_map)
        )
    return entries


def _tell_namesakes_apart(entries: Sequence[Entry], folder: Path) -> None:
    """If different files have one name, every id becomes a path."""
    if len({entry.id for entry in entries}) < len({entry.image for entry in entries}):
        for entry in entries:
            entry.id = path_id(entry.image, folder)


def _one_for_each_image(entries: Sequence[Entry], problems: Problems) -> list[Entry]:
    """Tables of boxes have a row for each box. The labels of an image's rows are compared later."""
    first: dict[tuple[str, Path], Entry] = {}
    for entry in entries:
        if (kept := first.setdefault((entry.id, entry.image), entry)) is entry:
            continue
        kept.repeats.append(entry)
        if differing := [role for role, value in _identity(entry).items() if value != _identity(kept)[role]]:
            problems.errors.append(
                f"{entry.where}: duplicate id {entry.id!r}, also in {kept.where} with another {differing[0]}."
            )
    if repeated := Counter({entry.id: 1 + len(entry.repeats) for entry in first.values() if entry.repeats}):
        problems.notes.append(
            f"Rows that name the same image are one case: {repeated.total():,} rows of {len(repeated):,} "
            f"images ({some(repeated, 2)})."
        )
    return list(first.values())


def _refuse_copied_rows(listing: Listing, problems: Problems) -> None:
    """In a table that was written for this program, a row that adds nothing was probably meant for another image."""
    for entry in listing.entries:
        if entry.repeats and all(row.columns == entry.columns for row in entry.repeats):
            where = entry.repeats[0].where
            problems.errors.append(
                f"{where}: duplicate id {entry.id!r}: the row repeats {entry.where}. Keep one."
            )


def _identity(entry: Entry) -> dict[str, object]:
    patient = patient_key(entry.columns.get("patient", ""))
    return {"split": entry.split, "patient": patient, "mask": entry.mask, "gaze_map": entry.gaze_map}

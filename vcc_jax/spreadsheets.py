"""Excel workbooks, as the text that saving each sheet as CSV would give."""

import csv
import io
import re
import zipfile
from pathlib import Path

import python_calamine

from vcc_jax.errors import UserError

SUFFIXES = (".xlsx", ".xlsm", ".xls")
MAX_UNPACKED_BYTES = 500_000_000
MAX_CELLS = 50_000_000

_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # A zip archive, and the container of .xls.
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')


def is_workbook(content: bytes) -> bool:
    return content.startswith(_STARTS)


def read_sheets(content: bytes, path: Path) -> dict[str, str]:
    """The text of each visible sheet that holds anything, by name. A line of the text is a row of the sheet."""
    try:
        if content.startswith(b"PK"):
            _check_size(content, path)
        workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = python_calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
        sheets = {name: _rows(workbook.get_sheet_by_name(name, load_merged_cells=True)) for name in names}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it as CSV in UTF-8.") from None
    texts = {}
    for name, rows in sheets.items():
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
        if rows:
            texts[name] = text.getvalue()
    return texts


def _rows(sheet: python_calamine.CalamineSheet) -> list[list[str]]:
    """A sheet's cells. One that is merged downwards, such as a patient's beside their images, holds for each row."""
    rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return " ".join(str(value).splitlines())


def _check_size(content: bytes, path: Path) -> None:
    """Refuses a workbook that is too large. The library holds every cell up to the last filled one."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB.")
        for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist()):
            columns, last_row = {b"A"}, 0
            for cell in _FILLED_CELL.finditer(archive.read(name)):
                columns.add(cell[1])
                last_row = max(last_row, int(cell[2]))
            if last_row * max(map(_column_number, columns)) > MAX_CELLS:
                raise UserError(f"{path} has a sheet that spans more than the limit of {MAX_CELLS:,} cells.")


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number

"""The smallest .xlsx files that a spreadsheet opens."""

import zipfile

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006/relationships"


def _cell(place, value):
    if isinstance(value, tuple):  # The cell's type and its XML.
        return f'<c r="{place}" t="{value[0]}">{value[1]}</c>'
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'
    return f'<c r="{place}"><v>{value}</v></c>'


def write_workbook(path, last_cell=None, merged=None, settings="", **sheets):
    """Each sheet is a list of rows. `last_cell` is the place of one further cell, and `merged` a range."""
    path.parent.mkdir(parents=True, exist_ok=True)
    listed, links = "", ""
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, rows) in enumerate(sheets.items(), 1):
            listed += f'<sheet name="{name}" sheetId="{number}" r:id="s{number}"/>'
            links += f'<Relationship Id="s{number}" Type="{_RELATIONS}/worksheet" Target="worksheets/{number}.xml"/>'
            body = ""
            for line, row in enumerate(rows, 1):
                cells = (_cell(f"{chr(ord('A') + column)}{line}", value) for column, value in enumerate(row))
                body += f'<row r="{line}">{"".join(cells)}</row>'
            if last_cell:
                body += f"<row>{_cell(last_cell, 1)}</row>"
            merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
            archive.writestr(
                f"xl/worksheets/{number}.xml",
                f'<worksheet xmlns="{_MAIN}"><sheetData>{body}</sheetData>{merges}</worksheet>',
            )
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{_MAIN}" xmlns:r="{_RELATIONS}"><sheets>{listed}</sheets>{settings}</workbook>',
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels", f'<Relationships xmlns="{_PACKAGE}">{links}</Relationships>'
        )
        archive.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{_PACKAGE}">'
            f'<Relationship Id="w" Type="{_RELATIONS}/officeDocument" Target="xl/workbook.xml"/></Relationships>',
        )
    return path

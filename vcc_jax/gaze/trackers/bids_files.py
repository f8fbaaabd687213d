"""The files of a BIDS data set: their names, their JSON sidecars and their tables without a header."""

import csv
import io
import json
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.gaze.trackers.export import read_unpacked
from vcc_jax.tables import Table, read_text

Sidecar: TypeAlias = dict[str, object]

_ROWS_AT_ONCE = 20_000


def split_name(path: Path) -> tuple[dict[str, str], str]:
    """The entities, such as `sub` and `task`, and the suffix that says what kind of file it is."""
    *words, suffix = path.name.partition(".")[0].split("_")
    return dict(word.split("-", 1) for word in words if "-" in word), suffix


def companions(path: Path, suffix: str, *extensions: str) -> list[Path]:
    """The files of another kind that apply to this one, nearest last: BIDS lets them lie in higher folders."""
    entities, _ = split_name(path)
    folders = []
    for folder in path.absolute().parents[
        :4
    ]:  # Those of the data type, the session, the subject and the set.
        folders.append(folder)
        if (folder / "dataset_description.json").is_file():
            break
        if len(folders) > 1 and not re.match("sub-|ses-", folder.name):
            break
    found = []
    for folder in reversed(folders):
        named = (file for extension in extensions for file in folder.glob(f"*{suffix}{extension}"))
        fitting = [
            (len(own), file)
            for file in named
            for own, kind in [split_name(file)]
            if kind == suffix and own.items() <= entities.items() and not file.name.startswith(".")
        ]
        found += [file for _, file in sorted(fitting)]
    return found


def read_sidecar(path: Path, suffix: str) -> Sidecar:
    merged: Sidecar = {}
    for file in companions(path, suffix, ".json"):
        try:
            content = json.loads(read_text(file))
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
        if not isinstance(content, dict):
            raise UserError(f"{file} does not hold a JSON object.")
        merged |= content
    return merged


def section(sidecar: Sidecar, name: str) -> Sidecar:
    value = sidecar.get(name)
    return value if isinstance(value, dict) else {}


def read_recording(path: Path, sidecar: Sidecar) -> Table:
    """A table whose header is the sidecar's `Columns`. Drafts of the standard had it in the file."""
    reader = csv.reader(io.StringIO(read_unpacked(path), newline=None), delimiter="\t")
    listed = sidecar.get("Columns")
    header = list(map(str, listed)) if isinstance(listed, list) else []
    blocks, block = [], []
    lines: list[int] = []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            while len(row) > len(header) and not row[-1].strip():
                row.pop()
            if not lines and (row == header or any(cell.endswith("x_coordinate") for cell in row)):
                header = row
            elif not header:
                raise UserError(f"{path} has no JSON sidecar that lists its Columns. Keep the two together.")
            elif len(row) != len(header):
                raise UserError(
                    f"{path}, line {reader.line_num} has {len(row)} cells between tabs, but its sidecar "
                    f"lists {len(header)} Columns."
                )
            else:
                block.append(row)
                lines.append(reader.line_num)
            if len(block) == _ROWS_AT_ONCE:
                blocks.append(np.array(block, np.dtypes.StringDType()))
                block = []
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
    blocks.append(np.array(block, np.dtypes.StringDType()).reshape(len(block), len(header)))
    cells = np.strings.strip(np.concatenate(blocks))
    return Table(path, tuple(header), tuple(cells.T), np.array(lines, int))

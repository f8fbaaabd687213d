"""Tables that a program holds in memory, as columns of text."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.tables import column_key

Columns: TypeAlias = dict[str, list[str]]

_MISSING = ("nan", "NaT", "<NA>")  # As NumPy and pandas print a missing value.


def is_table(value: object) -> bool:
    """A dict of columns, a list of rows that are dicts, a data frame or a structured array."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(row, Mapping) for row in value)
    return isinstance(value, Mapping) or hasattr(value, "columns")


def text_columns(table: object, what: str) -> Columns:
    """`table` passes `is_table`, and `what` names it in messages."""
    columns: Columns = {}
    for name, values in _named_columns(table):
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise UserError(f"{what}: the column {name!r} must be a list with a value for each row.")
        if find_column(columns, str(name)) is not None:
            raise UserError(f"{what} has two columns called {name!r}. Keep one.")
        columns[str(name)] = [_cell(value, f"{what}, row {row}: {name}") for row, value in enumerate(values)]
    if len({len(cells) for cells in columns.values()}) != 1:
        lengths = ", ".join(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise UserError(f"{what} needs columns of one length: {lengths or 'it has none'}.")
    return columns


def find_column(columns: Columns, name: str) -> str | None:
    """The column's name as the table spells it."""
    return next((own for own in columns if column_key(own) == column_key(name)), None)


def _named_columns(table: object) -> Iterable[tuple[object, object]]:
    if isinstance(table, Mapping):
        return table.items()
    if isinstance(table, np.ndarray):
        return [(name, table[name]) for name in table.dtype.names or ()]
    if isinstance(table, list | tuple):
        names = dict.fromkeys(name for row in table for name in row)
        return [(name, [row.get(name) for row in table]) for name in names]
    return _frame_columns(table)


def _frame_columns(frame: "pandas.DataFrame") -> list[tuple[object, object]]:  # type: ignore[name-defined]
    """A named index counts as a column: it often holds the id or the patient."""
    indexed = [name for name in getattr(getattr(frame, "index", None), "names", ()) if name is not None]
    levels = [(name, frame.index.get_level_values(name)) for name in indexed if name not in frame.columns]
    return levels + [(name, frame[name]) for name in frame.columns]


def _cell(value: object, where: str) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return " ".join(value.splitlines())
    if isinstance(value, list | tuple):
        if not all(isinstance(part, str) for part in value):
            raise UserError(f"{where} holds several numbers. Give each finding a column of its own.")
        return "|".join(value)
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return "" if value is None or str(value) in _MISSING else str(value)

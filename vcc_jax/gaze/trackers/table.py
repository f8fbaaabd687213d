"""Any table of samples or fixations. Columns are found by common names, or mapped by the user."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.trackers.export import (
    SECONDS,
    Export,
    is_false,
    likely_seconds,
    numbers,
    stated_seconds,
    words,
)
from vcc_jax.gaze.tracks import Recording, Series, Track, runs, sample_interval
from vcc_jax.gaze.units import SCREEN_FRACTIONS, SCREEN_PIXELS, UNITS
from vcc_jax.tables import Table

ORIGINS = ("top-left", "bottom-left", "centre")

_UNIT = "(in)?([mnuμ]?s|m?secs?|(milli|micro)?seconds)?"
_POSITIONS = (
    "#(px|pos|position|coord|coordinate)?",
    "(gaze|fix|fixation|mouse|cursor|client|page|pos|position)#(px)?",
)
_ROLES = {
    "time": (f"(start|onset)(time)?{_UNIT}", f"(client|asc|date)?time(stamp)?{_UNIT}", f"ts?{_UNIT}"),
    "duration": (f"(fix|fixation)?(dur|duration|dwell){_UNIT}",),
    "end": (f"end(time)?{_UNIT}",),
    "id": ("(image|stimulus|media)(id|name|file)?", "file(name)?", "id"),
    "reader": ("(reader|participant|subject|observer)(id|name)?",),
    "valid": ("valid",),
    "fixation": ("fixation(id|index)",),
}
_DAY = 86400  # Seconds.
_CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,:]\d+)?)\s*([ap]m)?", re.IGNORECASE)


def recognises(export: Export) -> bool:
    return bool(export.hints.columns or export.pair(*_POSITIONS))


def position_columns(export: Export) -> tuple[str, str]:
    x, y = export.pair(*_POSITIONS) or ("x", "y")
    return export.hints.columns.get("x", x), export.hints.columns.get("y", y)


def read(export: Export, is_mouse: bool = False) -> Recording:
    hints, position = export.hints, position_columns(export)
    for role in hints.columns:
        choose(dict.fromkeys(["x", "y", *_ROLES]), role, "role of a column")
    table = export.table([*position, *hints.columns.values()])
    names = _roles(export, table)
    if not (names["time"] or names["duration"]):
        raise UserError(
            f"{export.path} has no column of times or durations among {', '.join(table.header)[:300]}. "
            "Name one, as in --column time=NAME or --column duration=NAME."
        )
    x, y = (numbers(table, name) for name in position)
    x = np.where(is_false(table, names["valid"]), np.nan, x)
    notes: list[str] = []
    time, duration = _times(export, table, names, notes)
    if duration is None and not is_mouse:
        x = np.where((x == y) & np.isin(x, (0, -1)), np.nan, x)  # How most trackers write lost gaze.
        if hints.format != "table":
            _check_regular(export, time)
    everything = Track(time, x, y, duration, is_mouse=is_mouse and duration is None)
    case, reader, number = (words(table, names[role]) for role in ("id", "reader", "fixation"))
    units = _units(export, table, x, y)

    tracks = []
    for rows in runs(reader, case, units):
        if names["id"] and not case[rows.start] and case.any():
            continue
        track = replace(everything.take(rows), units=units[rows.start], stimulus=case[rows.start] or None)
        if duration is not None and names["fixation"]:
            numbered = [run.stop - 1 for run in runs(number[rows]) if number[rows][run.start]]
            track = track.take(np.array(numbered, int))
        tracks.append(_from_top_left(export, replace(track, reader=reader[rows.start] or None)))
    return Recording(tracks, notes=notes)


def _roles(export: Export, table: Table) -> dict[str, str | None]:
    keys = {re.sub(r"[\W_]", "", name.casefold()): name for name in table.header}
    names: dict[str, str | None] = {}
    for role, patterns in _ROLES.items():
        fitting = (name for pattern in patterns for key, name in keys.items() if re.fullmatch(pattern, key))
        names[role] = export.hints.columns.get(role) or next(fitting, None)
    # Among samples, an id that changes with every row numbers the rows and names no image.
    is_guessed = names["id"] and "id" not in export.hints.columns and not (names["duration"] or names["end"])
    if is_guessed and len(runs(words(table, names["id"]))) == len(table):
        names["id"] = None
    return names


def _times(
    export: Export, table: Table, names: dict[str, str | None], notes: list[str]
) -> tuple[Series, Series | None]:
    def unit_of(name: str, usual: float, shortest: float) -> float:
        if export.hints.time_unit:
            return SECONDS[export.hints.time_unit]
        if stated := stated_seconds(name):
            return stated
        if "units" in table:  # A table that `vcc gaze` wrote.
            return SECONDS["s"]
        unit = likely_seconds(usual, shortest)
        symbol = next(symbol for symbol, length in SECONDS.items() if length == unit)
        notes.append(f"{name} is read as {symbol}, from the size of its values; --time-unit overrides this.")
        return unit

    def middle(values: Series) -> float:
        return float(np.median(values[values > 0])) if (values > 0).any() else np.nan

    clock, length = names["time"], names["duration"]
    is_clock = bool(clock and any(map(_CLOCK.search, table.array(clock)[:10])))
    time = _clock_seconds(table, str(clock)) if is_clock else numbers(table, clock)
    if length:
        duration = numbers(table, length)
        if clock and not is_clock:
            time = time * unit_of(clock, sample_interval(time), 2e-3)
        return time, duration * unit_of(length, middle(duration), 0.01)
    if names["end"]:
        duration = (_clock_seconds if is_clock else numbers)(table, names["end"]) - time
        unit = 1 if is_clock else unit_of(str(clock), middle(duration), 0.01)
        return time * unit, duration * unit
    return time * (1 if is_clock else unit_of(str(clock), sample_interval(time), 4e-4)), None


def _clock_seconds(table: Table, name: str) -> Series:
    """ISO 8601, or else the time of day, which may pass midnight: no other date says which part is its day."""
    seconds, has_dates = np.full(len(table), np.nan), False
    for row, cell in enumerate(table.text(name)):
        try:
            moment = datetime.fromisoformat(cell)
            seconds[row], has_dates = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), True
        except ValueError:
            if match := _CLOCK.search(cell):
                seconds[row] = _seconds_of_day(match)
            elif cell:
                raise UserError(
                    f"{table.where(row)}: {name} is {cell[:60]!r}, not a time such as 18:33:31.277."
                ) from None
    if len(table) > 20 and sample_interval(seconds) >= 1 and (np.diff(seconds) == 0).mean() > 0.5:
        raise UserError(f"{table.path}: {name} has whole seconds only. Did a spreadsheet round it?")
    if has_dates:
        return seconds
    passes_midnight = np.diff(seconds, prepend=np.nan) < -_DAY / 2
    return seconds + _DAY * np.cumsum(passes_midnight)


def _seconds_of_day(clock: re.Match[str]) -> float:
    hour, minute, second, half_of_day = clock.groups()
    hours = int(hour) % 12 if half_of_day else int(hour)
    if half_of_day and half_of_day.lower() == "pm":
        hours += 12
    return 3600 * hours + 60 * int(minute) + float(re.sub("[,:]", ".", second))


def _check_regular(export: Export, time: Series) -> None:
    """A gap is lost gaze to an eye tracker, but a rest to a mouse."""
    steps = np.diff(time)
    steps = steps[steps > 0]
    if len(steps) and steps[steps > 5 * np.median(steps)].sum() > steps.sum() / 2:
        raise UserError(
            f"{export.path}: most of the time lies in gaps between rows. Add --format mouse if a cursor "
            "rested then, or --format table if gaze was not recorded."
        )


def _units(export: Export, table: Table, x: Series, y: Series) -> np.ndarray:
    stated = np.strings.lower(words(table, "units"))
    if not export.hints.units and len(table) and np.isin(stated, UNITS).all():
        return stated
    reach = np.maximum(abs(x), abs(y))[np.isfinite(x + y)]
    likely = SCREEN_FRACTIONS if len(reach) and np.quantile(reach, 0.9) <= 2 else SCREEN_PIXELS
    return np.full(len(table), export.hints.units or likely, stated.dtype)


def _from_top_left(export: Export, track: Track) -> Track:
    """The other origins have y pointing up."""
    origin = export.hints.origin
    if origin == "top-left":
        return track
    size = (1.0, 1.0) if track.units.endswith("fractions") else export.hints.screen
    if size is None:
        raise UserError(
            f"{export.path}: --origin {origin} with pixels needs --screen, the size of their frame."
        )
    if origin == "centre":
        return replace(track, x=track.x + size[0] / 2, y=size[1] / 2 - track.y)
    return replace(track, y=size[1] - track.y)

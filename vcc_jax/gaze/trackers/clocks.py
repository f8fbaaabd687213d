"""A table's times and durations in seconds, whatever unit or notation they are written in."""

import re
from datetime import UTC, datetime

import numpy as np

from vcc_jax.column_roles import Columns
from vcc_jax.errors import UserError
from vcc_jax.gaze.spellings import SECONDS, stated_seconds
from vcc_jax.gaze.trackers.export import likely_seconds, numbers, words
from vcc_jax.gaze.tracks import Series, runs, sample_interval
from vcc_jax.tables import Table

_DAY = 86400  # Seconds.
_CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,:]\d+)?)\s*([ap]m)?", re.IGNORECASE)
# The fewest seconds that each can plausibly be.
_SHORTEST_STEP, _SHORTEST_FIXATION_STEP, _SHORTEST_DURATION = 4e-4, 2e-3, 0.01


def read_times(
    table: Table, names: Columns, time_unit: str | None, notes: list[str]
) -> tuple[Series, Series | None]:
    """Each row's time and, if the table has them, its duration. A unit that had to be guessed is noted."""

    def unit_of(name: str, usual: float, shortest: float) -> float:
        if time_unit:
            return SECONDS[time_unit]
        if stated := stated_seconds(name):
            return stated
        unit = likely_seconds(usual, shortest)
        symbol = next(symbol for symbol, length in SECONDS.items() if length == unit)
        notes.append(f"{name} is read as {symbol}, from the size of its values.")
        return unit

    clock, length = names.get("time"), names.get("duration")
    is_clock = bool(clock and any(map(_CLOCK.search, table.array(clock)[:10])))
    time = _clock_seconds(table, str(clock)) if is_clock else numbers(table, clock)
    if length and (not clock or words(table, length).any()):
        duration = numbers(table, length)
        if clock and not is_clock:
            time = time * unit_of(clock, _fixation_step(table, names, time), _SHORTEST_FIXATION_STEP)
        return time, duration * unit_of(length, _usual(duration), _SHORTEST_DURATION)
    if "end" in names:
        duration = (_clock_seconds if is_clock else numbers)(table, names["end"]) - time
        unit = 1 if is_clock else unit_of(str(clock), _usual(duration), _SHORTEST_DURATION)
        return time * unit, duration * unit
    return time * (1 if is_clock else unit_of(str(clock), sample_interval(time), _SHORTEST_STEP)), None


def _usual(values: Series) -> float:
    return float(np.median(values[values > 0])) if (values > 0).any() else np.nan


def _fixation_step(table: Table, names: Columns, time: Series) -> float:
    """The usual time from one fixation to the next, also where each is repeated over its samples."""
    movements = runs(words(table, names.get("fixation") or names["duration"]))
    step = sample_interval(time[[run.start for run in movements]])
    return sample_interval(time) if len(movements) < 2 else step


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

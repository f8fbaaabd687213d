"""A tracker table's positions, with NaN wherever a flag or a code says that gaze was lost."""

import numpy as np

from vcc_jax.column_roles import Columns, bare_name
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.movements import Flags
from vcc_jax.gaze.trackers.export import FALSE_WORDS, Hints, numbers, words
from vcc_jax.gaze.trackers.roles import EYES
from vcc_jax.gaze.tracks import Series, mean_of_eyes, runs
from vcc_jax.gaze.typed_words import word_keys
from vcc_jax.tables import Table

_BEYOND_ANY_SCREEN = 32767  # Trackers write this, 65535, 1e8 and the like for lost gaze.
_LOST_WORDS = {*FALSE_WORDS, "lost", "bad", "missing", "blink", "n", "f"}
_FOUND_WORDS = {"true", "yes", "valid", "ok", "good", "whole", "partial", "y", "t", ""}
_FOUND_WORDS |= {"wahr", "vrai", "vero", "verdadero", "waar"}
_WORST_USABLE_CODE, _LOST_CODE = 1, 4  # Tobii's validity codes run from 0, for a certain eye, to 4.


def read_positions(
    table: Table, names: Columns, hints: Hints, *, are_samples: bool, notes: list[str]
) -> tuple[Series, Series]:
    """Where each eye has its own columns, the mean of those that were found, or the wanted one."""
    prefixes = [""] if "x" in names else [f"{eye}_" for eye in EYES if hints.eye in (None, eye)]
    places = []
    for prefix in prefixes:
        if f"{prefix}x" not in names:
            continue
        x, y = (numbers(table, names[prefix + axis]) for axis in "xy")
        is_lost = ~(np.maximum(abs(x), abs(y)) < _BEYOND_ANY_SCREEN)
        if are_samples:
            is_lost |= _is_lost_code(x, y, hints.origin)
        for role in dict.fromkeys(["valid", f"{prefix}valid"]):
            if role in names:
                is_lost |= _is_invalid(table, names[role], is_lost, notes)
        places.append(np.where(is_lost, np.nan, [x, y]))
    if not places:
        raise UserError(f"{table.path} has no position of the {hints.eye} eye.")
    both = np.stack(places, axis=1)
    return mean_of_eyes(both[0]), mean_of_eyes(both[1])


def _is_lost_code(x: Series, y: Series, origin: str | None) -> Flags:
    """0, 0 or -1, -1, or a point off the screen, such as -999, -999, that no eye could hold so exactly."""
    is_code = (x == y) & np.isin(x, (0, -1))
    is_odd = np.minimum(x, y) >= 9999
    if origin != "centre":
        is_odd |= np.maximum(x, y) < 0
    rows = np.flatnonzero(is_odd)
    for run in runs(x[rows], y[rows]):
        is_code[rows[run]] |= run.stop - run.start >= 3 or x[rows[run.start]] == y[rows[run.start]]
    return is_code


def _is_invalid(table: Table, name: str, lacks_position: Flags, notes: list[str]) -> Flags:
    cells = word_keys(words(table, name))
    kinds = set(cells.tolist())
    if kinds <= _LOST_WORDS | _FOUND_WORDS | {"0", "1"} and not kinds <= {"0", "1", ""}:
        return np.isin(cells, ["0", *_LOST_WORDS])
    values = numbers(table, name)
    given = set(values[np.isfinite(values)].tolist())
    if _are_tobii_codes(name, given):
        notes.append(f"{name} is read as Tobii's codes: 0 and 1 are good, and 2 to 4 are lost.")
        return values > _WORST_USABLE_CODE
    if given == {0, 1} and lacks_position[values == 1].all() and not lacks_position[values == 0].all():
        notes.append(f"{name} is read with 0 as good, since only those rows have a position.")
        return values == 1
    if all(0 <= value <= 1 for value in given):
        return values == 0
    raise UserError(
        f"{table.path}: {name} holds {some((f'{value:g}' for value in sorted(given)), 6)}, which are neither "
        "a flag (1 is good, 0 is lost) nor Tobii's codes (0 is good, 4 is lost). Rewrite it as a flag, or "
        "set its role aside, as in --column valid=none."
    )


def _are_tobii_codes(name: str, given: set[float]) -> bool:
    if not given <= set(range(_LOST_CODE + 1)):
        return False
    return _LOST_CODE in given or ("validity" in bare_name(name) and (given == {0} or not given <= {0, 1}))

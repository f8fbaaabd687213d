"""Columns that say which eye movement a row belongs to: a fixation, a saccade, a blink."""

import re
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool

from vcc_jax.column_roles import Role, bare_name
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.typed_words import word_key
from vcc_jax.tables import Cells, Table

Flags: TypeAlias = Bool[np.ndarray, " rows"]

_EYE = "(l|r|left|right)?"
_FIXATION = re.compile(f"(e?fix|fixa|fixations?|fixationen|visualintake|f){_EYE}")
_LOST = re.compile(f"(e?blinks?|eyesnotfound|lost|missing|invalid|nodata|b){_EYE}")
_OTHER = re.compile(
    f"(e?sacc?|[ie]sac|(micro)?sa(cc|kk)ade[ns]?|(smooth)?pursuit|purs|[hil]*pso|glissade|noise|unclassified|s){_EYE}"
)
_FLAG_NAME = re.compile("(is|in)?fix(ation|ating)?")
_YES, _NO = {"1", "true", "yes"}, {"0", "false", "no", ""}
_MOST_KINDS = 30
_PROBED_ROWS = 2000


def event_role(table: Table) -> Role:
    """Such a column has no usual name, so it is known by the words in it."""
    probe = table.take(np.arange(min(len(table), _PROBED_ROWS)))
    names = [
        re.escape(bare_name(name))
        for name, cells in zip(probe.header, probe.cells, strict=True)
        if _names_movements(name, cells)
    ]
    return Role("event", ("|".join(names),) if names else (), likely="(event|movement)(type|label|class)$")


def _names_movements(name: str, cells: Cells) -> bool:
    kinds = set(cells.tolist())
    if len(kinds) > _MOST_KINDS:
        return False
    words = {bare_name(word_key(kind)) for kind in kinds}
    if _is_flag(name, words):
        return True
    # Single letters also stand for a sex or a group, and "fixation" alone for the cross between trials.
    if max(map(len, words), default=0) == 1 and not re.search("event|type|label|move", bare_name(name)):
        return False
    has_others = any(_OTHER.fullmatch(word) or _LOST.fullmatch(word) for word in words)
    return "saccade" in words or (has_others and any(map(_FIXATION.fullmatch, words)))


def _is_flag(name: str, words: set[str]) -> bool:
    return bool(_FLAG_NAME.fullmatch(bare_name(name)) and words & _YES and words <= _YES | _NO)


def read_movements(table: Table, column: str, notes: list[str]) -> tuple[Flags, Flags]:
    """Which rows belong to a fixation, and in which the eye was lost."""
    cells = table.array(column)
    words = {kind: bare_name(word_key(kind)) for kind in dict.fromkeys(cells.tolist())}
    is_flag = _is_flag(column, set(words.values()))
    fixations = {
        kind for kind, word in words.items() if (word in _YES if is_flag else _FIXATION.fullmatch(word))
    }
    if len(cells) and not fixations:
        raise UserError(
            f"{table.path}: {column} holds {some(map(repr, words), 5)}, and none of these is 'fixation'. "
            "Write that word in the rows of fixations, or remove the column."
        )
    lost = {kind for kind, word in words.items() if _LOST.fullmatch(word)}
    known = fixations | lost | {kind for kind, word in words.items() if not word or _OTHER.fullmatch(word)}
    if not is_flag and (unknown := [kind for kind in words if kind not in known]):
        notes.append(f"Rows whose {column} is {some(map(repr, unknown), 5)} are not taken for fixations.")
    return _among(cells, fixations), _among(cells, lost)


def _among(cells: Cells, kinds: set[str]) -> Flags:
    return np.fromiter((cell in kinds for cell in cells.tolist()), bool, len(cells))

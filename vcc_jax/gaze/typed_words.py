"""Words in a table's cells, which people and spreadsheets type in several ways."""

import unicodedata
from collections import Counter

import numpy as np

from vcc_jax.tables import Cells

TOTALS = "(grand )?(totals?|sum|summe)"  # What begins a spreadsheet's last row.


def word_key(word: str) -> str:
    """The same whatever the letter case, the Unicode form, the kind of spaces and a full stop at the end."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")


def word_keys(cells: Cells) -> Cells:
    return _replaced(cells, {word: word_key(word) for word in set(cells.tolist())})


def in_one_spelling(cells: Cells) -> Cells:
    """Each name as it is most often written, so that `Ann` and `ANN` are one reader."""
    counts, usual = Counter(cells.tolist()), dict[str, str]()
    spellings = {word: usual.setdefault(word_key(word), word) for word, _ in counts.most_common()}
    return cells if len(usual) == len(counts) else _replaced(cells, spellings)


def _replaced(cells: Cells, words: dict[str, str]) -> Cells:
    return np.array([words[cell] for cell in cells.tolist()], np.dtypes.StringDType())

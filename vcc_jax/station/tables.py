"""The tables that make a folder of readings a data folder."""

import csv
import hashlib
import io
import itertools
import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from vcc_jax.cases.labels import label_key
from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.files import escape_cell, sha256_of, write_atomically, write_json
from vcc_jax.gaze.units import IMAGE_FRACTIONS
from vcc_jax.runs import formats
from vcc_jax.station.records import Reading
from vcc_jax.station.study import Study

logger = logging.getLogger(__name__)

_FIXATIONS = ("id", "reader", "x", "y", "duration", "start", "units")
_ANSWERS = ("id", "reader", "before", "after", "model", "model_with_trace", "seconds", "finished", "run")
_OWN_COLUMNS = ("id", "image", "label", "reader_label", "readers", "split", "mask")


def _text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_cell, row) for row in rows)
    return text.getvalue()


def relative_path(path: Path, folder: Path) -> str:
    """The way from the folder to a file, which holds when the two are moved together."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


class Tables:
    def __init__(self, folder: Path, study: Study) -> None:
        self._folder = folder
        self._entries = {entry.id: entry for entry in study.entries}
        self._carried = [
            name
            for name in dict.fromkeys(name for entry in study.entries for name in entry.columns)
            if name not in (*_OWN_COLUMNS, "gaze_map")  # The readers' gaze takes the place of the data's.
        ]
        # The data's own labels are the truth, unless readers were asked another question.
        known = {label_key(entry.columns.get("label", "")) for entry in study.entries} - {""}
        self._keeps_labels = known <= set(map(label_key, study.classes))
        # Stay points are most of the text, and never change.
        self._stay_rows: dict[tuple[str, str], str] = {}
        self._record = folder / ".tables.json"
        self._written: dict[str, list[str]] = {}
        if self._record.is_file():
            with formats.reading(self._record, "Delete it. The tables are then set aside and written anew."):
                self._written.update(json.loads(self._record.read_bytes()))

    def write(self, readings: Collection[Reading]) -> None:
        if not readings:
            return
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for reading in readings:
            votes[reading.id][reading.label] += 1
            if (key := (reading.reader, reading.id)) not in self._stay_rows:
                rows = ([reading.id, reading.reader, *stay, IMAGE_FRACTIONS] for stay in reading.stays)
                self._stay_rows[key] = _text(rows)
        cases = (self._case(self._entries[case], votes[case]) for case in sorted(votes))
        labelled = [row for row in cases if row[_OWN_COLUMNS.index("label")]]
        texts = {
            "fixations.csv": _text([_FIXATIONS]) + "".join(self._stay_rows.values()),
            "labels.csv": _text([[*_OWN_COLUMNS, *self._carried], *labelled]),
            "answers.csv": _text([_ANSWERS, *map(_answer, readings)]),
        }
        try:
            self._replace({name: text.encode(errors="surrogateescape") for name, text in texts.items()})
        except PermissionError as error:  # On Windows, while a spreadsheet has the file open.
            logger.warning(f"The reading is saved, but the tables must wait for the next one: {error}")

    def _case(self, entry: Entry, votes: Counter[str]) -> list[object]:
        (first, most), *others = votes.most_common()
        is_tie = any(count == most for _, count in others)
        majority = "" if is_tie else first
        own = entry.columns.get("label", "")
        label = own if self._keeps_labels and label_key(own) else majority
        mask = relative_path(entry.mask, self._folder) if isinstance(entry.mask, Path) else ""
        carried = (entry.columns.get(name, "") for name in self._carried)
        return [
            entry.id,
            relative_path(entry.image, self._folder),
            label,
            majority,
            votes.total(),
            entry.split,
            mask,
            *carried,
        ]

    def _replace(self, contents: dict[str, bytes]) -> None:
        """Replaces only what the station itself wrote. A table that someone has edited is set aside."""
        for name, content in contents.items():
            path, ours = self._folder / name, [hashlib.sha256(content).hexdigest()]
            if path.exists() and (digest := sha256_of(path)) in [*ours, *self._written.get(name, [])]:
                ours.append(digest)  # Both count, since the process may die before the table is replaced.
            elif path.exists():
                names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
                kept = path.rename(next(other for other in names if not other.exists()))
                logger.warning(f"{path} was edited. Your version is kept as {kept.name}.")
            self._written[name] = ours
        write_json(self._record, self._written)
        for name, content in contents.items():
            write_atomically(self._folder / name, content)


def _answer(reading: Reading) -> list[object]:
    review = reading.review
    shown = (review.shown.get(key, {}) if review else {} for key in ("alone", "with_trace"))
    models = [max(probabilities, key=probabilities.__getitem__, default="") for probabilities in shown]
    after, run = (review.label, review.run) if review else ("", "")
    return [reading.id, reading.reader, reading.label, after, *models, reading.seconds, reading.finished, run]

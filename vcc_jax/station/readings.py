"""Finished readings on disk: a file each, written once, from which the data folder's tables follow."""

import contextlib
import hashlib
import re
import secrets
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import numpy as np

from vcc_jax.errors import UserError, some
from vcc_jax.files import write_csv
from vcc_jax.runs import formats
from vcc_jax.runs.locks import locked
from vcc_jax.station.records import Reading, Review, Setup
from vcc_jax.station.study import Study
from vcc_jax.station.tables import Tables
from vcc_jax.station.traces import COLUMNS, Trace

_SETTINGS = "station.json"
_MOVE_AWAY = "Restore it, or move it out of the folder."

Record = TypeVar("Record", Setup, Reading, Review)


class AlreadyAnsweredError(UserError):
    """An answer is given once."""


def reader_name(text: object) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split()) if isinstance(text, str) else ""
    if not 0 < len(name) <= 80 or not name.isprintable():
        raise UserError("Enter a reader's name of 1 to 80 characters.")
    return name


def stored_classes(folder: Path) -> Sequence[str] | None:
    """The classes with which reading began in this folder."""
    return _read(folder / _SETTINGS, Setup).classes if (folder / _SETTINGS).is_file() else None


def _read(path: Path, kind: type[Record]) -> Record:
    advice = formats.RESTORE if kind is Setup else _MOVE_AWAY
    content = formats.read_stored(path, "a reading station's file", advice)
    del content["format_version"]
    with formats.reading(path, advice):
        return kind(**content)


def _secret_of(folder: Path, study: Study) -> str:
    """A new folder gets its secret here, and so does one of format 1."""
    path = folder / _SETTINGS
    setup = _read(path, Setup) if path.is_file() else Setup(study.classes)
    if not setup.secret:
        setup = replace(setup, secret=secrets.token_hex(16))
        formats.write_stored(path, asdict(setup))
    return setup.secret


def _file_name(text: str) -> str:
    """Legible, safe on any file system, and different for different texts."""
    digest = hashlib.sha256(ascii(text).encode()).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[-40:]}-{digest}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Readings:
    """The readings of one folder. One process holds it; any of its threads may add to it."""

    def __init__(self, folder: Path, study: Study) -> None:
        self.folder, self._mutex = folder, threading.Lock()
        began_with = stored_classes(folder)
        if began_with is None and any(folder.glob("[!.]*")):
            raise UserError(
                f"{folder} holds other files, and none is ever overwritten. Choose another --out."
            )
        if began_with is not None and set(began_with) != set(study.classes):
            raise UserError(
                f"{folder} was read with the classes {some(began_with)}, not {some(study.classes)}. "
                "Give the same classes, or another --out."
            )
        with contextlib.ExitStack() as stack:
            busy = f"Another station is writing to {folder}. Readers can share that one."
            stack.enter_context(locked(folder / ".lock", busy))
            self.secret = _secret_of(folder, study)
            self._readings = self._load(study)
            self._names = {reader.casefold(): reader for reader, _ in self._readings}
            self._tables = Tables(folder, study)
            self._tables.write(self._readings.values())
            self._lock = stack.pop_all()

    def __len__(self) -> int:
        return len(self._readings)

    def close(self) -> None:
        with self._mutex:
            self._lock.close()

    def known_as(self, reader: str) -> str:
        """The spelling under which a reader began, so that another letter case is not another reader."""
        return self._names.get(reader.casefold(), reader)

    def get(self, reader: str, case: str) -> Reading | None:
        return self._readings.get((reader, case))

    def add(
        self,
        reader: str,
        case: str,
        label: str,
        trace: Trace,
        stays: Sequence[Sequence[float]],
        run: str | None,
    ) -> Reading:
        """Stores a reader's own answer. It is on disk when this returns."""
        seconds = float(trace[-1, 0]) if len(trace) else 0.0
        reading = Reading(reader, case, label, _now(), seconds, stays, run)
        with self._mutex:
            if earlier := self.get(reader, case):
                return _same(earlier, earlier.label, label)
            events = [["" if np.isnan(value) else value for value in event] for event in trace.tolist()]
            write_csv(self._path("traces", reading, ".csv"), COLUMNS, events)
            own = {key: value for key, value in asdict(reading).items() if key != "review"}
            formats.write_stored(self._path("readings", reading), own)
            self._names.setdefault(reader.casefold(), reader)
            return self._keep(reading)

    def add_review(
        self, reading: Reading, label: str, run: str, shown: dict[str, dict[str, float]]
    ) -> Reading:
        """Stores the answer after seeing the model, apart from the one before."""
        with self._mutex:
            reading = self._readings[reading.reader, reading.id]
            if reading.review:
                return _same(reading, reading.review.label, label)
            review = Review(label, _now(), run, shown)
            formats.write_stored(self._path("reviews", reading), asdict(review))
            return self._keep(replace(reading, review=review))

    def _keep(self, reading: Reading) -> Reading:
        self._readings[reading.reader, reading.id] = reading
        self._tables.write(self._readings.values())
        return reading

    def _path(self, kind: str, reading: Reading, suffix: str = ".json") -> Path:
        return self.folder / kind / _file_name(reading.reader) / (_file_name(reading.id) + suffix)

    def _load(self, study: Study) -> dict[tuple[str, str], Reading]:
        readings = []
        for path in self.folder.glob("readings/*/[!.]*.json"):
            reading = _read(path, Reading)
            if (review := self._path("reviews", reading)).is_file():
                reading = replace(reading, review=_read(review, Review))
            readings.append(reading)
        if strays := {reading.id for reading in readings} - {entry.id for entry in study.entries}:
            raise UserError(
                f"{self.folder} has readings of images that are not in this data ({some(sorted(strays), 3)}). "
                "Restore them, or choose another --out."
            )
        readings.sort(key=lambda reading: reading.finished)
        return {(reading.reader, reading.id): reading for reading in readings}


def _same(reading: Reading, stored: str, given: str) -> Reading:
    """Sending an answer again, after a lost reply, is harmless. Changing it is refused."""
    if stored != given:
        raise AlreadyAnsweredError(f"{reading.reader} has already answered {stored!r} for this image.")
    return reading

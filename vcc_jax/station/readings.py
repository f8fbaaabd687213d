"""The readings of a running station, and the rules for changing them."""

import contextlib
import secrets
import threading
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vcc_jax.errors import UserError, some, suggest
from vcc_jax.files import local_path
from vcc_jax.locks import locked
from vcc_jax.station.folder import ReadingsFolder, now, roster_of
from vcc_jax.station.records import Reading, Review, Setup, Trace, Withdrawal, continued, find_stays
from vcc_jax.station.study import Question, Study
from vcc_jax.station.tables import Tables


class ConflictError(UserError):
    """The stored answer is not what the page takes it for, as when a reader has two pages open."""


def reader_name(text: object) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split()) if isinstance(text, str) else ""
    if not 0 < len(name) <= 80 or not name.isprintable():
        raise UserError("Enter a reader's name of 1 to 80 characters.")
    return name


class Readings:
    """The readings in one folder, which one process holds for all its threads. A change is on disk when it returns.

    Sending a step again, after a lost reply, is harmless.
    """

    def __init__(self, path: Path, study: Study) -> None:
        self._folder, self._mutex = ReadingsFolder(path), threading.Lock()
        _check_fit(self._folder, study.question)
        roster = roster_of(study, path)
        self._tables = Tables(self._folder, study.question, roster)
        with contextlib.ExitStack() as stack:
            busy = f"Another station is writing to {path}. Readers can share that one."
            stack.enter_context(locked(path / ".lock", busy))
            self._readings = {(one.reader, one.id): one for one in self._folder.readings()}
            if strays := {case for _, case in self._readings} - roster.keys():
                raise UserError(
                    f"{path} has readings of images that are not in this data ({some(sorted(strays), 3)}). "
                    "Restore them, or choose another --out."
                )
            self._names = {reader.casefold(): reader for reader, _ in self._readings}
            self._unreadable = self._folder.unreadable()
            with self._changing():
                self.secret = _set_up(self._folder, study.question)
                self._folder.write_roster(roster)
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

    def is_withdrawn(self, reader: str) -> bool:
        return self._folder.withdrawn().has_reader(reader)

    def get(self, reader: str, case: str) -> Reading | None:
        return self._readings.get((reader, case))

    def count_of(self, reader: str) -> int:
        with self._mutex:
            return sum(name == reader for name, _ in self._readings)

    def add(
        self,
        reader: str,
        case: str,
        label: str,
        trace: Trace,
        size: tuple[int, int],
        image_version: str,
        run: str | None,
    ) -> Reading:
        """Stores a reader's own answer. After an undo, its trace goes on from the earlier one."""
        trace = continued(self._folder.undone_trace(reader, case, image_version), trace)
        seconds = float(trace[-1, 0]) if len(trace) else 0.0
        stays = find_stays(trace, *size)
        with self._changing():
            if earlier := self.get(reader, case):
                _require_same(earlier.label, label)
                return earlier
            reading = Reading(reader, case, label, now(), seconds, stays, run, size, image_version)
            self._folder.write_reading(reading, trace)
            self._names.setdefault(reader.casefold(), reader)
            return self._keep(reading)

    def undo(self, reader: str, case: str, label: str) -> None:
        """Takes back the answer `label`, while the reader is still blind to the model."""
        with self._changing():
            if (reading := self.get(reader, case)) is None:
                return
            if reading.saw_model:
                raise ConflictError("The model has been shown for that image, so your first answer stays.")
            _require_same(reading.label, label)
            self._folder.set_aside(reading)
            del self._readings[reader, case]
            self._tables.write(self._readings.values())

    def show_model(self, reading: Reading, run: str) -> None:
        """Makes the answer final. It must come before the model's prediction leaves the station."""
        with self._changing():
            reading = self._standing(reading)
            if not reading.saw_model:
                self._folder.write_shown(reading, run)
                self._readings[reading.reader, reading.id] = replace(reading, saw_model=True)

    def add_review(self, reading: Reading, review: Review) -> None:
        """Stores the answer after seeing the model, apart from the one before."""
        with self._changing():
            reading = self._standing(reading)
            if reading.review:
                _require_same(reading.review.label, review.label)
                return
            self._folder.write_review(reading, review)
            self._keep(replace(reading, saw_model=True, review=review))

    def note_image(self, case: str, is_readable: bool) -> None:
        """Records whether an image can be decoded, so that the owner learns why readers cannot finish."""
        with self._mutex:
            unreadable = self._unreadable - {case} if is_readable else self._unreadable | {case}
            if unreadable != self._unreadable:
                self._folder.write_unreadable(unreadable)
                self._unreadable = unreadable

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._mutex, self._folder.changing():
            yield

    def _standing(self, reading: Reading) -> Reading:
        current = self.get(reading.reader, reading.id)
        if current is None or current.finished != reading.finished:
            raise ConflictError("Your answer for that image was undone on another page.")
        return current

    def _keep(self, reading: Reading) -> Reading:
        self._readings[reading.reader, reading.id] = reading
        self._tables.write(self._readings.values())
        return reading


def _check_fit(folder: ReadingsFolder, question: Question) -> None:
    """Refuses a question other than the folder's. Classes may be given an order later, but grades keep theirs."""
    began_with = folder.question()
    if began_with is None:
        if any(folder.path.glob("[!.]*")):
            raise UserError(
                f"{folder.path} holds other files, and none is ever overwritten. Choose another --out."
            )
    elif not began_with.has_the_answers_of(question) or (began_with.is_ordered and began_with != question):
        raise UserError(
            f"{folder.path} was read with {began_with}, not {question}. Give the same, or another --out."
        )


def _set_up(folder: ReadingsFolder, question: Question) -> str:
    """Returns the folder's secret. A new folder gets it here, and so does one of format 1."""
    stored = folder.setup()
    if stored and stored.secret and stored.task == question.kind:
        return stored.secret
    secret = stored.secret if stored and stored.secret else secrets.token_hex(16)
    folder.write_setup(Setup(question.classes, secret, question.kind))
    return secret


def _require_same(stored: str, given: str) -> None:
    if stored != given:
        raise ConflictError(f"You had already answered {stored!r} for that image, and that answer is kept.")


def withdraw_readings(
    folder: str | Path, reader: str, image: str | None = None, *, restore: bool = False
) -> int:
    """Leaves a reader out of the tables and the summary or, with an `image`'s id, only that reading.

    Nothing is deleted, and `restore` takes the same withdrawal back. The station may be running.
    Returns the number of readings that have left the tables, or have come back.
    """
    stored = ReadingsFolder(local_path(folder))
    question = stored.require_question()
    with stored.changing():
        if (roster := stored.roster()) is None:
            raise UserError(
                f"{folder} does not list its images yet. Start `vcc read DATA --out {folder}` once, and try again."
            )
        readings = stored.readings()
        names = {reading.reader.casefold(): reading.reader for reading in readings}
        if (name := names.get(reader_name(reader).casefold())) is None:
            raise UserError(f"{folder} has no readings by {reader!r}. {suggest(reader, names.values())}")
        own = [reading.id for reading in readings if reading.reader == name]
        if image is not None and image not in own:
            raise UserError(f"{name} has no reading of the image {image!r}. {suggest(image, own)}")

        before = stored.withdrawn()
        if restore and image is not None and before.has_reader(name):
            raise UserError(f"{name} is withdrawn as a reader. Restore the reader first.")
        if ((name, image) in before.pairs) == restore:
            stored.add_withdrawal(Withdrawal(name, image, not restore, now()))
        Tables(stored, question, roster).write(readings)
        return abs(len(before.remaining(readings)) - len(stored.withdrawn().remaining(readings)))

"""Leaves a reading or a reader out of a study, or takes that back."""

from pathlib import Path

from vcc_jax.errors import UserError, suggest
from vcc_jax.files import local_path
from vcc_jax.station.folder import ReadingsFolder, now
from vcc_jax.station.readings import reader_name
from vcc_jax.station.records import Withdrawal
from vcc_jax.station.tables import Tables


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

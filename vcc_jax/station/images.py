"""The study's images as a page knows them: by keys that mean nothing to a reader, or to another study."""

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.cases.layouts.readings import signed
from vcc_jax.errors import UserError
from vcc_jax.hashing import file_digest
from vcc_jax.imaging.decoded import Levels, MeasuredImage
from vcc_jax.imaging.reading import decode_image, read_measured
from vcc_jax.station.folder import Roster
from vcc_jax.station.study import Study

logger = logging.getLogger(__name__)

# DICOM's W and L count whole values, so that -160 to 239 is W 400 and L 40. A narrower range is no such count.
_WHOLE_FROM = 16
_LONGEST_UNIT = 16


@dataclass(frozen=True, eq=False)
class Pixels:
    """An image as the page gets it. Grey DICOM has `measured`, and `levels` too if no window gives its grey scale."""

    size: tuple[int, int]
    levels: Levels | None
    measured: MeasuredImage | None

    @classmethod
    def read(cls, path: Path, bit_depth: int | None) -> "Pixels":
        measured = read_measured(path, bit_depth)
        if measured and measured.is_linear:
            return cls((measured.values.shape[0], measured.values.shape[1]), None, measured)
        decoded = decode_image(path, bit_depth)
        return cls(decoded.size, decoded.levels, measured)

    def content(self) -> bytes:
        """The measured values with NaN for padding, and then the levels, both little-endian."""
        parts = []
        if self.measured:
            parts.append(np.where(self.measured.is_padding, np.nan, self.measured.values).astype("<f4"))
        if self.levels is not None:
            parts.append(self.levels.astype(self.levels.dtype.newbyteorder("<"), copy=False))
        return b"".join(part.tobytes() for part in parts)

    def headers(self) -> dict[str, str]:
        channels = 1 if self.levels is None else self.levels.shape[2]
        headers = {"X-Shape": ",".join(map(str, (*self.size, channels)))}
        if self.levels is not None:
            headers["X-Bits"] = str(8 * self.levels.itemsize)
        if measured := self.measured:
            step = 1 if measured.high - measured.low >= _WHOLE_FROM and measured.width >= 1 else 0
            scale = {
                "low": measured.low,
                "high": measured.high,
                "step": step,
                "window": measured.width + step,
                "level": measured.centre + step / 2,
                "isReversed": measured.is_inverted,
                "unit": measured.unit[:_LONGEST_UNIT],
            }
            headers["X-Scale"] = json.dumps(scale)
        return headers


def pixel_digest(path: Path) -> str:
    """What two files of one picture share, whatever else the study holds. Empty if the file cannot be decoded."""
    try:
        return decode_image(path).digest()
    except UserError:
        return ""


class StalePageError(UserError):
    """The page shows something that the station no longer serves."""


class UnusableImageError(UserError):
    """An image cannot be decoded, or the model fails on it."""


@dataclass(frozen=True)
class Served:
    pixels: Pixels
    version: str  # Tells this content from any other that the same file has had.


@contextlib.contextmanager
def blinded() -> Iterator[None]:
    """Keeps a fault's message from the reader, because it names a file and a name can hold the label."""
    try:
        yield
    except (UserError, OSError) as error:
        logger.warning(str(error))
        raise UnusableImageError(
            "The station cannot use this image, and names the cause in its terminal. Press S to skip it."
        ) from None


class Images:
    def __init__(self, study: Study, roster: Roster, secret: str) -> None:
        """`secret` belongs to the folder of readings, so that keys outlast a restart and fit no other folder."""
        self._roster, self._secret, self._bit_depth = roster, secret, study.bit_depth
        self.study_key = signed(secret, (sorted(study.classes), study.question.is_multi_label))
        self._entries = {self.key_of(entry): entry for entry in study.entries}
        self._served: dict[
            str, tuple[tuple[int, int], str]
        ] = {}  # By version, the size and the pixels' digest.

    def key_of(self, entry: Entry) -> str:
        return signed(self._secret, (self.study_key, entry.id))

    def entry(self, key: str) -> Entry:
        if key not in self._entries:
            raise StalePageError("The station was started again without this image, or with another study.")
        return self._entries[key]

    def read(self, entry: Entry) -> Served:
        version = self._version(entry)
        with blinded():
            pixels = Pixels.read(entry.image, self._bit_depth)
            if version != self._roster[entry.id].version:
                raise UserError(f"{entry.image} has changed. Start the station again to have it read.")
        if version not in self._served:
            self._served[version] = pixels.size, pixel_digest(entry.image)
        return Served(pixels, version)

    def as_seen(self, entry: Entry, version: str) -> tuple[tuple[int, int], str]:
        """The size and the pixels' digest of the image, which must still be the one that the page was given."""
        if not version == self._roster[entry.id].version == self._version(entry):
            raise StalePageError("The image's file has changed since this page showed it.")
        if version not in self._served:  # The page got it before a restart.
            self.read(entry)
        return self._served[version]

    def _version(self, entry: Entry) -> str:
        with blinded():
            return signed(self._secret, file_digest(entry.image))

"""The study's images as a page knows them: by keys that mean nothing to a reader, or to another study."""

import contextlib
import hmac
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.errors import UserError
from vcc_jax.files import sha256_of
from vcc_jax.station.pixels import Pixels
from vcc_jax.station.study import Study

logger = logging.getLogger(__name__)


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
    def __init__(self, study: Study, secret: str) -> None:
        """`secret` belongs to the folder of readings, so that keys outlast a restart and fit no other folder."""
        self._secret, self._bit_depth = secret.encode(), study.bit_depth
        self._entries = {self.key_of(entry): entry for entry in study.entries}
        self._sizes: dict[str, tuple[int, int]] = {}  # By version.

    def key_of(self, entry: Entry) -> str:
        return self._sign(entry.id)

    def entry(self, key: str) -> Entry:
        if key not in self._entries:
            raise StalePageError("The station was started again without this image, or with another study.")
        return self._entries[key]

    def read(self, entry: Entry) -> Served:
        version = self._version(entry)
        with blinded():
            pixels = Pixels.read(entry.image, self._bit_depth)
        self._sizes[version] = pixels.size
        return Served(pixels, version)

    def size_as_seen(self, entry: Entry, version: str) -> tuple[int, int]:
        """The height and width of the image, which must still be the one that the page was given."""
        current = self._version(entry)
        if version != current:
            raise StalePageError("The image's file has changed since this page showed it.")
        if current not in self._sizes:  # The page got it before a restart.
            self.read(entry)
        return self._sizes[current]

    def _version(self, entry: Entry) -> str:
        with blinded():
            return self._sign(sha256_of(entry.image))

    def _sign(self, text: str) -> str:
        return hmac.new(self._secret, ascii(text).encode(), "sha256").hexdigest()[:32]

"""A decoded image as whole grey levels."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float32, UInt

from vcc_jax.errors import UserError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 700_000_000
WHITE = 65535

# uint8 or uint16, with black at 0 and white at the type's maximum; 1 or 3 channels.
Levels = UInt[np.ndarray, "h w c"]


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """An upright image, and what its file says about it."""

    levels: Levels
    patient: str = ""
    view: str = ""
    orientation: int = 1  # The EXIF orientation that has been applied.
    lossy: bool = False
    inferred_bits: int = 0  # The depth that its values suggest; 0 if it needs no depth to be read.
    resampled_from: tuple[int, int] | None = None  # The file's rows and columns, if its pixels are oblong.

    @property
    def stored_size(self) -> tuple[int, int]:
        """The height and width in which positions that are given in pixels count."""
        return self.resampled_from or self.size

    @property
    def size(self) -> tuple[int, int]:
        return self.levels.shape[0], self.levels.shape[1]

    def digest(self) -> str:
        """The same for the same pixels, whatever the format, bit depth or number of equal channels."""
        levels = without_equal_channels(self.levels)
        if levels.dtype == np.uint16 and is_widened(levels):
            levels = levels.astype(np.uint8)
        digest = hashlib.sha256(f"{levels.shape}{levels.dtype}".encode())
        digest.update(np.ascontiguousarray(levels).data)
        return digest.hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class MeasuredImage:
    """A grey DICOM image in its own units, before any window. It has the size of its `DecodedImage`."""

    values: Float32[np.ndarray, "h w"]
    is_padding: Bool[np.ndarray, "h w"]  # No part of the picture: black in any window, and `low` in `values`.
    low: float  # The lowest and the highest value.
    high: float
    centre: float  # The default window runs from centre - width / 2 to centre + width / 2.
    width: float
    is_linear: bool  # If not, the file's own curve is a table or a sigmoid, which the window approximates.
    is_inverted: bool  # High values are dark.
    unit: str  # Such as "HU"; empty if the file names none.


def check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{path} is {width} x {height} pixels; the limit is {MAX_PIXELS // 10**6} million. Reduce it."
        )


def without_equal_channels(levels: Levels) -> Levels:
    if levels.shape[2] != 3:
        return levels
    middle_row = levels[len(levels) // 2]  # It usually settles the matter, and much sooner.
    is_grey = (middle_row == middle_row[..., :1]).all() and (levels == levels[..., :1]).all()
    return levels[..., :1] if is_grey else levels


def is_widened(values: np.ndarray) -> bool:
    """Whether 16-bit values are 8-bit ones times 257."""
    middle_row = values[len(values) // 2]
    return not (middle_row % 257).any() and not (values % 257).any()


def quantise(fractions: np.ndarray) -> UInt[np.ndarray, "..."]:
    return np.rint(np.clip(fractions, 0, 1) * WHITE).astype(np.uint16)

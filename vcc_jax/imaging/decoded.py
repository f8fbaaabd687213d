"""A decoded image as whole grey levels."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import UInt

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

"""An image as the page gets it: bare numbers, so that window and level work at full depth and no tag leaves."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vcc_jax.imaging.decoded import Levels, MeasuredImage
from vcc_jax.imaging.reading import decode_image, read_measured

# DICOM's W and L count whole values, so that -160 to 239 is W 400 and L 40. A narrower range is no such count.
_WHOLE_FROM = 16
_LONGEST_UNIT = 16


@dataclass(frozen=True, eq=False)
class Pixels:
    """A grey DICOM file has `measured`. It has `levels` too if no window can give its own grey scale."""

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

"""How values of more than 8 bits become grey levels, in such a way that a few stray pixels change nothing."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.imaging.decoded import WHITE, quantise

_DEPTHS = (8, 10, 12, 14, 16)
_MAX_CLIPPED_SHARE = 0.05  # Room for burnt-in text.


@dataclass(frozen=True)
class Scaling:
    """The rules for one image."""

    source: Path | str  # For messages.
    bit_depth: int | None = None  # None judges the image by itself.
    keeps_peaks: bool = False  # In a mask or a heat map, a few bright pixels are the content.

    def levels(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """The uint16 levels of grey values of any type, and the image's own depth (see `depth`)."""
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            raise UserError(f"{self.source} has pixels that are not finite numbers.")
        is_float = values.dtype.kind == "f"
        outside = (values < 0) | (values > (1 if is_float else WHITE))
        if np.count_nonzero(outside) > self._strays(values):
            low, high = self.value_range(values)
            return quantise((values.astype(np.float64) - low) / ((high - low) or 1)), 0
        if is_float:
            return quantise(values), 0
        values = values.clip(0, WHITE)
        bits, own_bits = self.depth(values)
        return quantise(np.arange(WHITE + 1) / (2**bits - 1))[values], own_bits

    def depth(self, values: np.ndarray) -> tuple[int, int]:
        """The depth to scale 16-bit values by, and their own: the lowest that holds all but stray pixels.

        Their own depth is 0 for 8-bit values times 257, which mean the same in any data set.
        """
        strays = self._strays(values)
        uneven = np.count_nonzero(values % 257)
        if uneven <= strays and uneven <= np.count_nonzero(values) // 100:
            return 16, 0
        own_bits = next(bits for bits in _DEPTHS if np.count_nonzero(values >= 2**bits) <= strays)
        bits = self.bit_depth or own_bits
        clipped = np.count_nonzero(values >= 2**bits)
        if clipped > max(strays, _MAX_CLIPPED_SHARE * values.size):
            raise UserError(
                f"{self.source} uses {own_bits} bits, but the bit depth is {bits}, so "
                f"{clipped / values.size:.0%} of it would turn white. Save it with {bits} bits like the "
                f"other images or, if that is the depth of all of them, set data.bit_depth={own_bits}."
            )
        return bits, own_bits

    def value_range(self, values: np.ndarray) -> tuple[float, float]:
        """The lowest and the highest value, without stray pixels that lie far from all others."""
        strays = self._strays(values)
        ranked = np.partition(values, [strays, values.size - 1 - strays], axis=None)
        darkest = np.sort(ranked[: strays + 1])[::-1].astype(np.float64)
        brightest = np.sort(ranked[-strays - 1 :]).astype(np.float64)
        gap = (brightest[0] - darkest[0]) / 4 or np.inf
        return _last_before_gap(darkest, gap), _last_before_gap(brightest, gap)

    def _strays(self, values: np.ndarray) -> int:
        """How many pixels may be hot or dead: one in a thousand, or up to 4 in a small image."""
        return 0 if self.keeps_peaks else max(values.size // 1000, min(values.size // 16, 4))


def _last_before_gap(tail: np.ndarray, gap: float) -> float:
    jumps = np.flatnonzero(np.abs(np.diff(tail)) > gap)
    return float(tail[jumps[0] if len(jumps) else -1])


def common_depth(own_depths: Iterable[int]) -> int | None:
    """One depth for images with these depths of their own, or None if none has one.

    It is the highest, since a dark image cannot be told from one of fewer bits. But a few images that
    are 4 bits or more above all others do not get to turn those black.
    """
    depths = sorted(depth for depth in own_depths if depth)
    if not depths:
        return None
    highest_fifth = depths[len(depths) * 4 // 5 :]
    for depth, following in itertools.pairwise(highest_fifth):
        if following - depth >= 4:
            return depth
    return depths[-1]


def describe_depth(bit_depth: int) -> str:
    return f"16-bit images are read at a bit depth of {bit_depth}: white is {2**bit_depth - 1:,}."

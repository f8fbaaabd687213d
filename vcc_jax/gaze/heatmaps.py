"""The attention target y_soft: a Gaussian for each fixation, summed and scaled to a peak of 1."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from vcc_jax.gaze.fixations import Fixations

HeatMap: TypeAlias = Float[np.ndarray, "h w"]
Gaze: TypeAlias = Fixations | HeatMap

# A narrower Gaussian could fall between pixel centres and leave no trace.
_NARROWEST = 0.25


def usable_gaze(gaze: Gaze | None) -> Gaze | None:
    """Without the fixations that do not count. It is None if nothing is left, or if a heat map is black."""
    if isinstance(gaze, Fixations):
        return gaze.usable() or None
    return gaze if gaze is not None and np.any(gaze) else None


def scale_to_peak(values: HeatMap) -> HeatMap:
    peak = values.max()
    return (values / peak if peak > 0 else values).astype(np.float32)


def soft_map(
    fixations: Fixations, size: tuple[int, int], sigma: float | tuple[float, float], cutoff: float = 6.0
) -> HeatMap:
    """The map of `size` (height, width), with every reader given the same total weight.

    `sigma` is in the map's pixels, one number or (down, across); `cutoff` is a radius in sigmas.
    """
    sigmas = np.maximum(np.broadcast_to(sigma, 2), max(_NARROWEST, 0.75 / cutoff))
    down, across = (np.arange(length) + 0.5 for length in size)
    faintest = np.float32(np.exp(-0.5 * cutoff**2))
    total = np.zeros(size, np.float32)
    for own in fixations.usable().by_reader().values():
        points = own.canonical()
        points[:, 2] /= points[:, 2].sum()
        for x, y, weight, *view in points.tolist():
            rows, vertical = _profile(down, y * size[0], sigmas[0], cutoff)
            columns, horizontal = _profile(across, x * size[1], sigmas[1], cutoff)
            if view:  # Nobody saw what was off the screen.
                left, top, right, bottom = view
                vertical *= (down[rows] >= top * size[0]) & (down[rows] <= bottom * size[0])
                horizontal *= (across[columns] >= left * size[1]) & (across[columns] <= right * size[1])
            bump = vertical[:, None] * horizontal
            bump *= bump >= faintest
            bump *= weight
            total[rows, columns] += bump
    return scale_to_peak(total)


def _profile(centres: np.ndarray, mean: float, sigma: float, cutoff: float) -> tuple[slice, np.ndarray]:
    """A Gaussian along one axis, over the pixels within its reach."""
    reach = slice(max(0, int(mean - cutoff * sigma)), int(mean + cutoff * sigma) + 1)
    return reach, np.exp(-0.5 * ((centres[reach] - mean) / sigma) ** 2).astype(np.float32)

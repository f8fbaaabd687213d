"""Chooses the square windows that make a bag: those with the most gaze, or a grid."""

import itertools

import numpy as np
from jaxtyping import Float, Int

from vcc_jax.gaze.heatmaps import HeatMap

Corners = Int[np.ndarray, "n 2"]  # Top and left, in pixels.

# Sums that differ by less than this share of the largest are ties, whatever order they were added in.
_TIE = 1e-9


def _starts(length: int, side: int) -> Int[np.ndarray, " n"]:
    """At stride side / 2. Where that leaves a strip uncovered, one more window ends at the edge."""
    return np.union1d(np.arange(0, length - side + 1, max(1, side // 2)), [length - side])


def sliding_corners(size: tuple[int, int], side: int) -> Corners:
    """Every position of the sliding window, in row order."""
    tops, lefts = (_starts(length, side) for length in size)
    return np.stack(np.meshgrid(tops, lefts, indexing="ij"), -1).reshape(-1, 2)


def grid_corners(size: tuple[int, int], side: int) -> Corners:
    """Tiles that cover the canvas without overlapping, in row order. The last ones may hang over its edge."""
    return np.array(list(itertools.product(*(range(0, length, side) for length in size))))


def window_scores(gaze: HeatMap, side: int) -> Float[np.ndarray, " n"]:
    """The map's sum within each of `sliding_corners`."""
    sums = gaze
    for _ in range(2):  # Each pass sums down the rows, then turns the result.
        bands = [sums[start : start + side].sum(0, np.float64) for start in _starts(len(sums), side)]
        sums = np.stack(bands).T
    return sums.ravel()


def best_windows(gaze: HeatMap, side: int, count: int) -> Corners:
    """Up to `count` windows, best first. Ties go to the first in row order.

    Windows that no gaze reaches follow by their distance from the best one, not from the top left corner.
    """
    scores, corners = window_scores(gaze, side), sliding_corners((gaze.shape[0], gaze.shape[1]), side)
    if not scores.max() > 0:
        raise ValueError("An empty gaze map cannot choose windows.")
    # On a log scale, so that the faint tails of a Gaussian keep their order.
    with np.errstate(divide="ignore"):
        levels = np.round(np.log(scores / scores.max()) / _TIE)
    distances = np.where(scores > 0, 0, ((corners - corners[levels.argmax()]) ** 2).sum(1))
    return corners[np.lexsort((distances, -levels))[:count]]


def cut(image: np.ndarray, corners: Corners, side: int) -> np.ndarray:
    """The windows of an image (h, w, ...), as (n, side, side, ...). Beyond its edge they are zero."""
    patches = np.zeros((len(corners), side, side, *image.shape[2:]), image.dtype)
    for patch, (top, left) in zip(patches, corners.tolist(), strict=True):
        part = image[max(0, top) : top + side, max(0, left) : left + side]
        row, column = max(0, -top), max(0, -left)
        patch[row : row + part.shape[0], column : column + part.shape[1]] = part
    return patches

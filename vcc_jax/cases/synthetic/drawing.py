"""Shapes on a square canvas. Positions and lengths are fractions of its side, from the top left."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image
from scipy.special import expit

Plane: TypeAlias = Float[np.ndarray, "h w"]
Point: TypeAlias = Float[np.ndarray, "2"]


class Drawing(NamedTuple):
    image: UInt8[np.ndarray, "h w *channels"]
    mask: Bool[np.ndarray, "h w"]
    fixations: Float[np.ndarray, "n 3"]  # x, y and milliseconds.


def pixel_centres(size: int) -> tuple[Float[np.ndarray, "1 w"], Float[np.ndarray, "h 1"]]:
    steps = (np.arange(size, dtype=np.float32) + 0.5) / size
    return steps[None], steps[:, None]


def ellipse(size: int, centre: Point | tuple, radii: float | Point | tuple, blur: float = 0.08) -> Plane:
    """1 inside and 0 outside, with an edge whose width is `blur` radii."""
    x, y = pixel_centres(size)
    left, top = np.array(centre, np.float32)
    across, down = np.full(2, radii, np.float32)
    return expit((1 - np.sqrt(((x - left) / across) ** 2 + ((y - top) / down) ** 2)) / blur)


def mottle(rng: np.random.Generator, size: int, cells: int) -> Plane:
    """Smooth noise of about unit strength, with `cells` bumps across."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


def with_grain(rng: np.random.Generator, image: np.ndarray, strength: float) -> np.ndarray:
    """Adds sensor noise to an image in 0..1 and rounds it to bytes."""
    noisy = image + strength * rng.standard_normal(image.shape, np.float32)
    return np.round(255 * noisy.clip(0, 1)).astype(np.uint8)


def look_at(
    rng: np.random.Generator, targets: Float[np.ndarray, "n 2"], milliseconds: float, scatter: float
) -> Float[np.ndarray, "n 3"]:
    """One fixation near each target."""
    points = (targets + rng.normal(0, scatter, targets.shape)).clip(0.01, 0.99)
    return np.column_stack([points, milliseconds * rng.lognormal(0, 0.25, len(points))])

"""A picture like a frontal chest X-ray, with or without a nodule."""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from vcc_jax.cases.synthetic.drawing import (
    Drawing,
    Plane,
    ellipse,
    look_at,
    mottle,
    pixel_centres,
    with_grain,
)

# Far enough from the edges to stay in view after the training shifts, zooms and rotations.
MARKER_INSET = 0.16
MARKER_HALF_SIDE = 0.045


def _chest(
    rng: np.random.Generator, size: int, centres: Float[np.ndarray, "2 2"], radii: Float[np.ndarray, "2"]
) -> Plane:
    x, y = pixel_centres(size)
    middle, height = centres.mean(0)
    body = np.maximum(
        ellipse(size, (middle, 0.68), (0.45, 0.6), 0.04), ellipse(size, (middle, 0), (0.1, 0.3))
    )
    lungs = sum(ellipse(size, centre, radii) for centre in centres)
    heart = ellipse(size, (middle + 0.05, height + 0.17), (rng.uniform(0.11, 0.14), 0.11))
    sideways = np.abs(x - middle)
    diaphragm = expit((y - height - 0.24 - 2.5 * (sideways - 0.18) ** 2) / 0.012)
    air = lungs * (1 - heart) * (1 - diaphragm)
    ribs = np.sin(2 * np.pi * (rng.uniform(10, 12) * (y - 1.6 * (sideways - 0.12) ** 2) + rng.random()))
    spine = np.exp(-((sideways / 0.04) ** 2)) * (1 + 0.2 * np.sin(130 * y))
    tissue = 0.56 + 0.12 * spine + 0.08 * heart + air * (0.045 * ribs - 0.34)
    return 0.05 + body * (tissue + 0.02 * mottle(rng, size, 7) + 0.012 * mottle(rng, size, 24))


def draw_xray(rng: np.random.Generator, size: int, lesion: bool, marker: bool = False) -> Drawing:
    """The gaze goes down one lung and up the other; with a nodule, it ends by dwelling there."""
    middle, height = rng.normal((0.5, 0.5), 0.012)
    radii = np.array([0.145, 0.3]) * rng.uniform(0.93, 1.07, 2)
    centres = np.array([[middle - 0.19, height], [middle + 0.19, height]])
    image = _chest(rng, size, centres, radii)

    spots = centres[rng.integers(2, size=6)] + radii * rng.uniform((-0.35, -0.55), (0.35, 0.3), (6, 2))
    nodule = lesion * ellipse(size, spots[0], rng.uniform(0.045, 0.065, 2), 0.15)
    image = (image + rng.uniform(0.35, 0.5) * nodule) * rng.uniform(0.9, 1.1)

    # Drawn with or without a marker, so that it changes nothing else in the picture.
    marker_x = rng.choice([MARKER_INSET, 1 - MARKER_INSET])
    x, y = pixel_centres(size)
    if marker:
        image[np.maximum(np.abs(x - marker_x), np.abs(y - MARKER_INSET)) < MARKER_HALF_SIDE] = 1

    levels = np.linspace(-0.65, 0.55, 4)[:, None] * [0, radii[1]]
    scan = look_at(rng, np.concatenate([centres[0] + levels, centres[1] + levels[::-1]]), 200, 0.03)
    ending = look_at(rng, spots[[0] * 6], 450, 0.015) if lesion else look_at(rng, spots, 200, 0.03)
    return Drawing(with_grain(rng, image, 0.012), nodule > 0.5, np.concatenate([scan, ending]))

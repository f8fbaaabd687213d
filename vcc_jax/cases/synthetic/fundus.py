"""A picture like a colour fundus photograph, with or without a cluster of small lesions."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vcc_jax.cases.synthetic.drawing import Drawing, Plane, Point, ellipse, look_at, mottle, with_grain

RETINA = (0.72, 0.33, 0.14)
DISC = (0.98, 0.8, 0.5)
MACULA = (0.42, 0.16, 0.08)
VESSEL = (0.42, 0.08, 0.06)
EXUDATE = (1.0, 0.95, 0.45)

# The centres of windows a quarter of the canvas wide that slide by half their width.
_WINDOW_CENTRES = np.stack(np.meshgrid(*[np.arange(1, 8) / 8] * 2), -1).reshape(-1, 2)


def _vessels(rng: np.random.Generator, size: int, disc: Point) -> Plane:
    side = max(size, 256)  # Thin lines need the finer grid.
    canvas = Image.new("L", (side, side))
    pen = ImageDraw.Draw(canvas)
    inward = np.sign(0.5 - disc[0])

    def grow(start: Point, heading: float, bend: float, steps: int, width: float) -> None:
        headings = heading + np.cumsum(rng.normal(bend, 0.12, steps))
        path = start + 0.03 * np.cumsum(np.stack([inward * np.cos(headings), np.sin(headings)], 1), 0)
        pen.line((side * np.vstack([start, path])).ravel().tolist(), 255, max(1, round(side * width)))
        if steps > 12:
            for fork in rng.choice(np.arange(3, steps), 3, replace=False):
                grow(path[fork], headings[fork] + rng.choice([-0.8, 0.8]), 0, 7, width / 2)

    for up in (-1, 1):
        grow(disc, up * 1.5, -up * 0.09, 24, 0.011)  # The arcades, which curve round the macula.
        grow(disc, up * 1.8, -up * 0.02, 14, 0.008)
        grow(disc, up * 2.6, 0, 8, 0.006)
    smooth = canvas.filter(ImageFilter.BoxBlur(side / 400)).resize((size, size), Image.Resampling.BOX)
    return np.asarray(smooth, np.float32) / 255


def draw_fundus(rng: np.random.Generator, size: int, lesion: bool) -> Drawing:
    """The gaze visits the disc, the macula and three other places alike; a lesion lies at one of those."""
    side = rng.choice([-1, 1])
    disc = rng.normal((0.5 + side * 0.27, 0.49), 0.012)
    macula = rng.normal((0.5 - side * 0.03, 0.51), 0.012)
    is_clear = (np.hypot(*(_WINDOW_CENTRES - 0.5).T) < 0.36) & (np.hypot(*(_WINDOW_CENTRES - disc).T) > 0.19)
    sites = rng.choice(_WINDOW_CENTRES[is_clear], 3, replace=False)

    spots = np.zeros((size, size), np.float32)
    if lesion:
        for offset in rng.uniform(-0.04, 0.04, (rng.integers(4, 7), 2)):
            radius = max(rng.uniform(0.012, 0.019), 0.8 / size)
            spots = np.maximum(spots, ellipse(size, sites[0] + offset, radius, 0.15))

    image = np.array(RETINA, np.float32)[:, None, None] * (1 + 0.05 * mottle(rng, size, 8))
    for colour, opacity in (
        (MACULA, 0.7 * ellipse(size, macula, 0.06, 0.4)),
        (DISC, ellipse(size, disc, (0.058, 0.066), 0.12)),
        (VESSEL, 0.7 * _vessels(rng, size, disc)),
        (EXUDATE, spots),
    ):
        image += opacity * (np.array(colour, np.float32)[:, None, None] - image)
    light = ellipse(size, (0.5, 0.5), 0.48, 0.008) * ellipse(size, (0.5, 0.5), 0.6, 0.2)
    image *= light * rng.uniform(0.9, 1.1, (3, 1, 1)).astype(np.float32)

    visits = rng.permutation(np.vstack([disc, macula, sites]))
    fixations = look_at(rng, visits.repeat(3, axis=0), 300, 0.015)
    return Drawing(with_grain(rng, image.transpose(1, 2, 0), 0.008), spots > 0.5, fixations)

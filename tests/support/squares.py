"""Made-up images on which gaze shows where the label lies."""

import numpy as np


def squares_with_gaze(count):
    """A blue square makes a case positive, and its reader's gaze rests there."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    images, gaze = rng.integers(60, size=(count, 32, 32, 3), dtype=np.uint8), np.zeros((count, 32, 32))
    for image, heat, label in zip(images, gaze, labels, strict=True):
        top, left = 4 * rng.integers(7, size=2)
        heat[top : top + 8, left : left + 8] = 1
        image[heat > 0, 2] += np.uint8(150 * label)
    return images, labels, gaze

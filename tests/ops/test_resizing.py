import numpy as np
import pytest
from PIL import Image

from vcc_jax.ops.maps import resize_squares


@pytest.mark.parametrize(
    ("side", "size"), [(200, 224), (7, 32), (16, 32), (1, 4), (32, 32), (50, 32), (64, 32), (300, 7)]
)
def test_it_equals_pillows_bilinear_resizing(side, size):
    images = np.random.default_rng(side).random((2, 3, side, side, 2), np.float32)
    found = np.asarray(resize_squares(images, size))
    for bag, patch, channel in np.ndindex(2, 3, 2):
        picture = Image.fromarray(images[bag, patch, ..., channel])
        expected = picture.resize((size, size), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(found[bag, patch, ..., channel], expected, atol=1e-5)

import dataclasses

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vcc_jax.batches.augment import Augmentation, Picture, bind_augmentations
from vcc_jax.batches.batch import Batch
from vcc_jax.configuration.schema import AugmentConfig

DEFAULT = Augmentation()
GEOMETRY = jax.jit(dataclasses.replace(DEFAULT, probability=1.0, brightness=0, contrast=0, gamma=0))
ROWS, COLUMNS = np.mgrid[:32, :48] + 0.5
INSIDE = np.ones((32, 48), bool)


def centre_of(values):
    return np.array([(values * COLUMNS).sum() / 48, (values * ROWS).sum() / 32]) / values.sum()


@given(st.integers(0, 2**31), st.floats(0.35, 0.65), st.floats(0.35, 0.65))
def test_image_gaze_mask_and_fixations_move_together(seed, x, y):
    spot = np.exp(-((COLUMNS - 48 * x) ** 2 + (ROWS - 32 * y) ** 2) / 4)
    disc = (COLUMNS - 48 * x) ** 2 + (ROWS - 32 * y) ** 2 < 25
    picture = Picture(np.dstack([spot] * 3), spot, INSIDE, np.array([[x, y, 0.3]]), disc)
    image, gaze, _, fixations, mask = GEOMETRY(jax.random.key(seed), picture)
    np.testing.assert_allclose(centre_of(np.asarray(mask)), fixations[0, :2], atol=0.015)
    np.testing.assert_allclose(image[..., 0], gaze, atol=1e-5)
    np.testing.assert_allclose(centre_of(np.asarray(gaze)), fixations[0, :2], atol=2e-3)
    assert fixations[0, 2] == np.float32(0.3)


def test_a_flip_alone_mirrors_exactly():
    flip = Augmentation(1.0, True, *[0.0] * 6)
    image = np.random.default_rng(0).random((32, 48, 3), np.float32)
    picture = Picture(image, image[..., 0], INSIDE, np.array([[0.25, 0.5, 1]]), image[..., 0] > 0.5)
    found, _, inside, fixations, mask = jax.jit(flip)(jax.random.key(0), picture)
    np.testing.assert_array_equal(mask, picture.mask[:, ::-1])
    np.testing.assert_allclose(found, image[:, ::-1], atol=1e-6)
    assert inside.all() and fixations.tolist() == [[0.75, 0.5, 1]]


def test_each_change_comes_half_the_time_and_padding_stays_black():
    inside = COLUMNS > 8
    light = dataclasses.replace(DEFAULT, flip=False, shift=0, scale=0, rotation=0, gamma=0)
    run = jax.jit(jax.vmap(light, (0, None)))
    images = np.asarray(
        run(
            jax.random.split(jax.random.key(0), 400),
            Picture(np.full((32, 48, 3), 0.5), 0.0 * ROWS, inside, np.zeros((1, 3)), inside),
        )[0]
    )
    levels = images[:, 16, 24, 0]
    assert 0.42 < np.mean(np.abs(levels - 0.5) > 1e-6) < 0.58
    assert 0.2 <= levels.min() < 0.3 and 0.7 < levels.max() <= 0.8
    assert not images[:, ~inside].any()


def test_a_vertical_flip_mirrors_all_that_lies_on_the_chosen_images():
    image = np.random.default_rng(0).random((200, 4, 6, 3), np.float32)
    maps = {"gaze": image[..., 0], "inside": image[..., 1] > 0.5, "mask": image[..., 2] > 0.5}
    fixations = np.tile(np.float32([[0.5, 0.25, 1], [0, 0, 0]]), (200, 1, 1))
    batch = Batch(image, None, np.ones(200, bool), None, None, fixations=fixations, **maps)
    (flip,) = bind_augmentations(AugmentConfig(flip_vertical=True))[1:]
    found = jax.jit(lambda batch, keys: flip(batch, keys))(batch, jax.random.split(jax.random.key(0), 200))
    chosen = np.asarray(found.fixations[:, 0, 1] == 0.75)
    assert 0.4 < chosen.mean() < 0.6 and not found.fixations[:, 1].any()
    for name, before in (maps | {"image": image}).items():
        np.testing.assert_array_equal(getattr(found, name)[chosen], before[chosen, ::-1])
        np.testing.assert_array_equal(getattr(found, name)[~chosen], before[~chosen])

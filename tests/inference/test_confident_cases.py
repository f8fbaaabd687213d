"""Confident predictions keep their order."""

import jax.numpy as jnp
import numpy as np
from scipy.special import expit, log_expit, log_softmax
from support.untrained import LinearHead, linear_predictor

from vcc_jax.tasks.single_label import SingleLabel


def test_probabilities_that_float32_would_round_to_one_stay_apart(tmp_path):
    predictor = linear_predictor(tmp_path, [[0, 10]] * 3)
    levels = np.array([160, 180, 200, 220, 240], np.uint8)
    predictions = predictor.predict([np.full((32, 32), level) for level in levels])
    margins = 30 * (levels / 255)

    nodule = np.array([one.probabilities["nodule"] for one in predictions])
    assert (np.diff(nodule) > 0).all()
    np.testing.assert_allclose(1 - nodule, expit(-margins), rtol=1e-3)
    logs = np.array([one.outputs["log_probabilities"] for one in predictions])
    np.testing.assert_allclose(logs, log_expit(np.stack([-margins, margins], 1)), rtol=1e-3)


def test_log_probabilities_match_scipy_with_ties_and_any_scale():
    rng = np.random.default_rng(0)
    logits = (rng.integers(-3, 4, (200, 4)) * 10.0 ** rng.integers(-2, 4, (200, 1))).astype(np.float32)
    ours = SingleLabel.activate(jnp.asarray(logits))
    np.testing.assert_allclose(ours, log_softmax(logits.astype(float), 1), rtol=1e-5, atol=1e-12)


class GivesProbabilities(LinearHead):
    def __call__(self, batch, context):
        probabilities = jnp.tile(jnp.array([0.25, 0.75]), (len(batch.image), 1))
        return super().__call__(batch, context) | {"probabilities": probabilities}


def test_a_model_that_gives_probabilities_gets_their_log(tmp_path):
    predictor = linear_predictor(tmp_path, np.zeros((3, 2)), network=GivesProbabilities)
    (prediction,) = predictor.predict(np.zeros((32, 32), np.uint8))
    np.testing.assert_allclose(prediction.outputs["log_probabilities"], np.log([0.25, 0.75]), rtol=1e-6)

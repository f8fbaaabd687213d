"""The chest X-ray methods' own terms, against values worked by hand."""

from math import exp, log, sqrt

import jax
import numpy as np
import pytest
from support.xray import batch_of

from vcc_jax.batches.examples import blank_summary
from vcc_jax.losses.registry import resolve

LN2, LN3 = log(2), log(3)


def value(name, outputs, batch, count=1):
    """The term for the one example with gaze. The others' NaN maps must reach neither it nor its gradient."""
    outputs = {
        key: np.float32(own if key.startswith("log_") and not np.ndim(own) else [own] * 3)
        for key, own in outputs.items()
    }
    function = jax.value_and_grad(lambda given, own: tuple(resolve(name)(given, own)), has_aux=True)
    (total, counted), gradients = jax.jit(function)(outputs, batch)
    assert counted == count and all(np.isfinite(own).all() for own in gradients.values())
    return pytest.approx(float(total) / count, abs=2e-5)


def second_class(own):
    return np.stack([np.full(np.shape(own), 7.0), own], -1)


def test_ga_net_consistency():
    # With corners aligned, the map's row 2, 8 becomes 0, 1/3, 2/3, 1.
    outputs = {"class_maps": second_class([[2, 8]]), "log_gaze_uncertainty": -LN2}
    error = (1 / 9 + 1 / 9) / 4
    assert value("map_consistency", outputs, batch_of([[0, 0, 1, 1]] * 2, 1)) == error / (2 / 4) - LN2


def test_a_flat_class_map_counts_as_zero():
    outputs = {"class_maps": second_class([[2, 8]]), "log_gaze_uncertainty": 0}
    assert value("map_consistency", outputs, batch_of([[0, 0, 1, 1]] * 2, 0)) == 0.5 / 2


def test_iaa():
    # Gaze averages to 1, 0.5, 0; blurred with reflected edges it is 0.75, 0.5, 0.25; over its peak, 1, 2/3, 1/3.
    batch = batch_of([[1, 1, 1, 0, 0, 0]] * 2, 1)
    assert value("map_l1", {"class_maps": second_class([[5, 1, 3]])}, batch) == (0 + 2 / 3 + 1 / 6) / 3


def test_gg_cam():
    # The sigmoids are 3/4 and 1/2, against 1 and 1/4.
    outputs = {"class_maps": second_class([[LN3 / 2, 0]]), "log_map_scale": LN2, "log_gaze_uncertainty": LN2}
    batch = batch_of([[0.8, 0.8, 0.4, 0]] * 2, 1)
    assert value("map_sigmoid_mse", outputs, batch) == (1 / 16) / (2 * 4) + LN3
    outputs = {"logits": [0, LN3], "log_class_uncertainty": LN2}
    assert value("uncertain_cross_entropy", outputs, batch, count=2) == log(4 / 3) / 4 + LN3


def test_m_sen():
    batch = batch_of([[1, 0.5]])
    assert value("saliency_bce", {"saliency_logits": [[LN3, 0]]}, batch) == (log(4 / 3) + LN2) / 2
    assert value("saliency_adversarial", {"real_logit": LN3, "generated_logit": LN3}, batch) == log(
        4 / 3
    ) + log(4)


@pytest.mark.parametrize(
    ("fixations", "nss"),
    [
        ([[0.75, 0.25, 0.3], [0.8, 0.2, 0.1]], 1.5 + 0.5),  # One pixel, twice: z(f) is 3/2 and z(s) is -1/2.
        ([], sqrt(3) / 2 - (1.5 - 0.5) / 2),  # y_hard is the top row.
    ],
)
def test_eml_net(fixations, nss):
    # p is 1/2, 1/6, 1/6, 1/6 and q is 1/2, 1/2, 0, 0.
    outputs, batch = {"saliency": [[0.6, 0.2], [0.2, 0.2]]}, batch_of([[1, 1], [0, 0]], 0, fixations)
    assert value("saliency_kl_cc_nss", outputs, batch) == LN3 / 2 + 1 - 1 / sqrt(3) + nss


def test_deepgaze():
    outputs = {"log_saliency": np.log([[1 / 2, 1 / 4], [1 / 8, 1 / 8]])}
    assert value("saliency_likelihood", outputs, batch_of([[1, 0.5], [0, 0]])) == -2 / 3 * LN2


def test_eg_vit_smoothing():
    found = value("smoothed_cross_entropy", {"logits": [0, LN3]}, batch_of([[1]], 1), count=2)
    assert found == 0.95 * log(4 / 3) + 0.05 * log(4)


def soft_label(share):
    return (1 - share) * log(4) + share * log(4 / 3)


# Half of the time in two cells that touch at a corner, top left; 40% at the middle of the right edge.
FIXATIONS = [[0.05, 0.05, 0.1], [0.15, 0.15, 0.4], [0.95, 0.5, 0.4], [0.75, 0.55, 0.05], [0.5, 0.95, 0.05]]
SUMMARY = blank_summary((4, 4), 2)  # Class 0 is negative, and readers make 8 +- 1 fixations.


def test_gaze_mtl_diffusivity():
    outputs = {"diffusivity_logits": [0, LN3]}
    assert value("gaze_diffusivity", outputs, batch_of(np.ones((4, 4)), 0, FIXATIONS)) == soft_label(0.5)
    assert value("gaze_diffusivity", outputs, batch_of(np.ones((4, 4)))) == soft_label(4 / 100)


@pytest.mark.parametrize(
    ("label", "fixations", "cell"), [(1, FIXATIONS[2:], 7), (0, FIXATIONS[2:], 0), (1, [], 2)]
)
def test_gaze_mtl_location(label, fixations, cell):
    bottom_left = np.zeros((4, 4))
    bottom_left[3, 0] = 1
    found = value(
        "gaze_location", {"location_logits": range(9)}, batch_of(bottom_left, label, fixations, SUMMARY)
    )
    assert found == log(sum(map(exp, range(9)))) - cell


def test_gaze_mtl_time():
    batch = batch_of(np.ones((4, 4)), 0, FIXATIONS[:4], SUMMARY)
    assert value("gaze_time", {"time_logits": [0, LN3]}, batch) == soft_label(4 / 10)

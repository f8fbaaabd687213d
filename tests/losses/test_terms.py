"""The classification and attention terms against SciPy, scikit-learn and hand-worked values."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import log_loss

from vcc_jax import Batch, UserError, term
from vcc_jax.batches.examples import blank_summary
from vcc_jax.runtime.terms import bind_term

RNG = np.random.default_rng(0)
OUTPUTS = {
    "logits": RNG.standard_normal((4, 3)),
    "attention": RNG.random((4, 4, 6)),
    "hard": special.softmax(RNG.standard_normal((4, 4, 6, 2)), -1),
}
GAZE = RNG.random((4, 4, 6))
GAZE[2:] = np.nan
INSIDE = np.ones((4, 4, 6), bool)
INSIDE[:, :, 0] = False
# Example 2 has no gaze, and example 3 is padding.
BATCH = Batch(
    image=None,
    label=np.array([0, 2, 2, 1]),
    valid=np.array([True, True, True, False]),
    has_gaze=np.array([True, True, False, True]),
    domain=None,
    gaze=GAZE,
    inside=INSIDE,
    fixations=np.tile([[0.25, 0.1, 0.2], [0.9, 0.6, 0.2], [0, 0, 0]], (4, 1, 1)),
    summary=blank_summary((4, 6), 3).replace(class_counts=np.array([10.0, 5, 2])),
)
P = special.softmax(OUTPUTS["logits"][:3], -1)
TRUE = P[range(3), [0, 2, 2]]
MAPS = [(OUTPUTS["attention"][row, :, 1:], GAZE[row, :, 1:]) for row in range(2)]


def dice(predicted, gaze):
    targets = gaze <= 0.1, gaze > 0.1
    return 1 - np.mean(
        [
            2 * predicted[t, c].sum() / (predicted[..., c].sum() + t.sum() + 1e-6)
            for c, t in enumerate(targets)
        ]
    )


EXPECTED = {
    "cross_entropy": log_loss([0, 2, 2], P, labels=range(3)),
    "weighted_cross_entropy": log_loss([0, 2, 2], P, labels=range(3), sample_weight=[1 / 10, 1 / 2, 1 / 2]),
    "smoothed_cross_entropy": -np.sum((0.9 * np.eye(3)[[0, 2, 2]] + 0.1 / 3) * np.log(P)) / 3,
    "focal": np.mean(-((1 - TRUE) ** 2) * np.log(TRUE)),
    "gaze_mse": np.mean((10 * OUTPUTS["attention"][:2] - 10 * GAZE[:2]) ** 2),
    "gaze_dice": np.mean([dice(OUTPUTS["hard"][row], GAZE[row]) for row in range(2)]),
    "gaze_kl": np.mean([stats.entropy(gaze.ravel() + 1e-6, ours.ravel() + 1e-6) for ours, gaze in MAPS]),
    "gaze_cc": np.mean([1 - stats.pearsonr(ours.ravel(), gaze.ravel()).statistic for ours, gaze in MAPS]),
    "gaze_nss": -np.mean([stats.zscore(ours, axis=None)[[0, 2], [0, 4]] for ours, _ in MAPS]),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_value_and_that_absent_examples_reach_no_gradient(name):
    def value(outputs, batch):
        total, count = bind_term(name, term(name))(outputs, batch)
        return total / count

    with jax.enable_x64():
        run = jax.jit(jax.value_and_grad(value))
        found, gradients = jax.device_get(run(OUTPUTS, BATCH))
        on_flat_maps = run(jax.tree.map(np.zeros_like, OUTPUTS), BATCH)
    assert found == pytest.approx(EXPECTED[name], abs=1e-9)
    assert all(np.isfinite(one).all() and not one[3].any() for one in gradients.values())
    assert not gradients["attention"][2].any() and not gradients["hard"][2].any()
    assert all(np.isfinite(one).all() for one in jax.tree.leaves(on_flat_maps))


def test_mistakes_in_a_term_are_named():
    with pytest.raises(UserError, match=r"loss.cls.gama.*'loss.cls.gamma'"):
        bind_term("cls", term("focal", gama=1))
    with pytest.raises(UserError, match=r"loss.aux asks for 'aux_logits'.*logits, attention, hard"):
        bind_term("aux", term("cross_entropy", output="aux_logits"))(OUTPUTS, BATCH)
    with pytest.raises(UserError, match=r"loss.mine must return Term"):
        bind_term("mine", term(lambda outputs, batch: 1.0))(OUTPUTS, BATCH)


@pytest.mark.parametrize("name", ["cross_entropy", "weighted_cross_entropy"])
def test_class_weights_weigh_the_mean(name):
    total, count = bind_term(name, term(name, class_weights=(1, 5, 3)))(OUTPUTS, BATCH)
    assert total / count == pytest.approx(np.average(-np.log(TRUE), weights=[1, 3, 3]), rel=1e-5)
    with pytest.raises(UserError, match="needs 3 numbers"):
        bind_term(name, term(name, class_weights=2))(OUTPUTS, BATCH)

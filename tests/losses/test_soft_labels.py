"""The shipped terms on soft labels, and on findings of which some are unknown."""

import functools

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.metrics import log_loss
from support.bags import batch_of

from vcc_jax.batches.examples import blank_summary
from vcc_jax.errors import UserError
from vcc_jax.losses import bags, classification

RNG = np.random.default_rng(0)
OUTPUTS = {
    "logits": RNG.normal(size=(4, 3)),
    "bag_scores": RNG.normal(size=(4, 3)),
    "patch_logits": RNG.normal(size=(4, 2, 3)),
    "patch_scores": RNG.normal(size=(4, 2)),
    "patch_weights": {"attention": RNG.random((4, 2))},
    "instance_logits": RNG.normal(size=(4, 2, 3, 2)),
}
COUNTS, ABSENT = np.array([5.0, 2, 1]), np.array([3.0, 6, 4])
SUMMARY = blank_summary((2, 2), 3).replace(class_counts=COUNTS, absent_counts=ABSENT)
FINDINGS = np.array([[1, 0, np.nan], [0, 0, 0], [1, 1, 0], [np.nan] * 3])
KNOWN = ~np.isnan(FINDINGS)
TERMS = {
    "cross_entropy": classification.cross_entropy,
    "smoothed": classification.smoothed_cross_entropy,
    "weighted": classification.weighted_cross_entropy,
    "focal": classification.focal,
    "one_against_rest": bags.one_against_rest,
    "attended": bags.attended_cross_entropy,
    "clustering": functools.partial(bags.instance_clustering, extremes=1),
    "subtyping": functools.partial(bags.instance_clustering, extremes=1, subtyping=True),
}


def batch(labels, **fields):
    return batch_of(labels, np.ones((4, 2)), summary=SUMMARY, **fields)


@pytest.mark.parametrize("name", TERMS)
def test_mixed_labels_give_the_mix_of_the_terms(name):
    first, second, term = [0, 1, 2, 0], [2, 1, 0, 1], jax.jit(TERMS[name])
    mixed = term(OUTPUTS, batch(0.3 * np.eye(3)[first] + 0.7 * np.eye(3)[second]))
    expected = 0.3 * np.array(term(OUTPUTS, batch(first))) + 0.7 * np.array(term(OUTPUTS, batch(second)))
    np.testing.assert_allclose(mixed, expected, rtol=1e-5)


def test_mixed_class_numbers_are_refused_beyond_two_classes():
    with pytest.raises(UserError, match=r"shape \(batch, 3\)"):
        classification.cross_entropy(OUTPUTS, batch([0.5, 1.0, 2.0, 0.0]))


@pytest.mark.parametrize(
    ("term", "weights"),
    [
        (classification.cross_entropy, np.ones((4, 3))),
        (classification.weighted_cross_entropy, np.where(FINDINGS == 1, 1 / COUNTS, 1 / ABSENT)),
        (
            functools.partial(classification.cross_entropy, class_weights=(2, 3, 4)),
            np.where(FINDINGS == 1, [2, 3, 4], 1),
        ),
    ],
)
def test_cross_entropy_of_findings_is_scikit_learns_on_the_known_labels(term, weights):
    total, count = jax.jit(term)(OUTPUTS, batch(FINDINGS, multi_label=True))
    expected = log_loss(
        FINDINGS[KNOWN], special.expit(OUTPUTS["logits"])[KNOWN], sample_weight=weights[KNOWN]
    )
    assert total / count == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", TERMS)
def test_an_unknown_finding_has_no_gradient(name):
    given = batch(FINDINGS, multi_label=True)
    gradients = jax.jit(jax.grad(lambda outputs: TERMS[name](outputs, given).total))(OUTPUTS)
    sizes = (
        abs(gradients["logits"])
        + abs(gradients["bag_scores"])
        + abs(np.asarray(gradients["patch_logits"])).sum(1)
        + abs(np.asarray(gradients["instance_logits"])).sum((1, 3))
    )
    assert np.isfinite(sizes).all() and not sizes[~KNOWN].any() and sizes[FINDINGS == 1].all()

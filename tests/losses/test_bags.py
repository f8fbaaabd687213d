import functools
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from support.bags import batch_of

from vcc_jax.errors import UserError
from vcc_jax.losses import bags

RNG = np.random.default_rng(0)
SIZES, LABELS = [6, 3, 1], [2, 0, 1]
BATCH = batch_of(LABELS, np.arange(6) < np.array(SIZES)[:, None])


def value(function, outputs, batch=BATCH, **options):
    term = jax.jit(functools.partial(function, **options))(outputs, batch)
    return pytest.approx(float(term.total / term.count), rel=1e-5)


def test_contrastive_by_hand():
    # Both branches agree on each patch, and the two patches are at right angles: -ln(e^2 / 4).
    same = np.eye(2)[None]
    outputs = {"branches": {"h1": same, "h2": 3 * same}}
    assert value(bags.contrastive, outputs, batch_of([0], [[1, 1]])) == math.log(4) - 2


def test_contrastive_is_the_plain_loop():
    h = RNG.normal(size=(2, 3, 6, 5))

    def pair(a, b):
        return math.exp(a @ b / np.linalg.norm(a) / np.linalg.norm(b) / 0.3)

    def patch(bag, i, size):
        others = [(j, t, u) for j in range(size) if j != i for t in (0, 1) for u in (0, 1)]
        below = sum(pair(h[t, bag, i], h[u, bag, j]) for j, t, u in others)
        return -math.log(pair(h[0, bag, i], h[1, bag, i]) / below)

    expected = np.mean(
        [np.mean([patch(bag, i, size) for i in range(size)]) for bag, size in enumerate(SIZES[:2])]
    )
    assert value(bags.contrastive, {"branches": {"h1": h[0], "h2": h[1]}}, temperature=0.3) == expected


def test_contrastive_survives_dead_features_and_one_branch():
    def total(h):
        return bags.contrastive({"branches": {"h1": h, "h2": h}}, BATCH).total

    assert np.isfinite(jax.jit(jax.grad(total))(np.zeros((3, 6, 5)))).all()
    assert bags.contrastive({"branches": {"h1": np.ones((3, 6, 5))}}, BATCH) == (0, 0)


def test_each_head_sums_the_heads_terms():
    logits = RNG.normal(size=(2, 3, 3))
    surprise = -log_softmax(logits, -1)[:, range(3), LABELS]
    outputs = {"head_logits": {"h1": logits[0], "h2": logits[1]}}
    assert value(bags.each_head, outputs) == surprise.mean(1).sum()
    focal = (1 - np.exp(-surprise)) ** 2 * surprise
    assert value(bags.each_head, outputs, per_head="focal") == focal.mean(1).sum()


def test_patch_cross_entropies_weigh_every_bag_alike():
    logits, weights = RNG.normal(size=(3, 6, 3)), RNG.random((3, 6))
    surprise = -log_softmax(logits, -1)
    by_domain = [surprise[bag, :size, bag].mean() for bag, size in enumerate(SIZES)]
    assert value(bags.domain_cross_entropy, {"domain_logits": logits}) == np.mean(by_domain)
    by_label = [
        (weights[bag] * surprise[bag, :, LABELS[bag]])[:size].mean() for bag, size in enumerate(SIZES)
    ]
    outputs = {"patch_logits": logits, "patch_weights": {"attention": weights}}
    assert value(bags.attended_cross_entropy, outputs) == np.mean(by_label)


@pytest.mark.parametrize("subtyping", [False, True])
def test_instance_clustering_is_the_plain_loop(subtyping):
    scores, logits = RNG.normal(size=(3, 6)), RNG.normal(size=(3, 6, 3, 2))

    def svm(o, target):
        return math.log1p(math.exp(1 + o[1 - target] - o[target]))

    expected = []
    for bag, size in enumerate(SIZES[:2]):
        order, taken, own = np.argsort(-scores[bag, :size]), min(2, size // 2), LABELS[bag]
        targets = [(i, 1) for i in order[:taken]] + [(i, 0) for i in order[-taken:]]
        losses = [np.mean([svm(logits[bag, i, own], target) for i, target in targets])]
        for other in {0, 1, 2} - {own} if subtyping else ():
            losses.append(np.mean([svm(logits[bag, i, other], 0) for i in order[:taken]]))
        expected.append(np.mean(losses))
    outputs = {"patch_scores": scores, "instance_logits": logits}
    assert value(bags.instance_clustering, outputs, extremes=2, subtyping=subtyping) == np.mean(expected)
    with pytest.raises(UserError, match="extremes to 3 or less"):
        bags.instance_clustering(outputs, BATCH, extremes=4)


def test_one_against_rest_by_hand():
    scores = np.log([[3.0, 1.0, 1 / 3]])  # Sigmoids of 3/4, 1/2 and 1/4.
    expected = -math.log(3 / 4 * 1 / 2 * 3 / 4) / 3
    assert value(bags.one_against_rest, {"bag_scores": scores}, batch_of([0], [[1]])) == expected

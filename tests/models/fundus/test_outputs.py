"""What the bag models make of their heads."""

import numpy as np
from scipy import special, stats

from vcc_jax.models.fundus.base import mean_of_heads, monitor_with_entropy


def test_the_attentions_entropy_is_the_heads_mean_and_ignores_padding():
    first, second = np.float32([[1, 0, 0], [0.5, 0.5, 0]]), np.float32([[0.2, 0.3, 0.5], [0.9, 0.1, 0]])
    monitor = monitor_with_entropy(
        {"patch_weights": {"h1": first, "h2": second}, "monitor": {"own": first[:, 0]}}
    )
    expected = (stats.entropy(first, axis=1) + stats.entropy(second, axis=1)) / 2
    np.testing.assert_allclose(monitor["attention_entropy"], expected, rtol=1e-5)
    assert monitor.keys() == {"own", "attention_entropy"}


def test_a_findings_logit_is_the_log_odds_of_the_heads_mean_probability():
    first, second = 3 * np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
    outputs = mean_of_heads({"h1": first, "h2": second}, multi_label=True)
    expected = (special.expit(first) + special.expit(second)) / 2
    np.testing.assert_allclose(special.expit(outputs["logits"]), expected, rtol=1e-5)

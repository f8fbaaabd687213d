import jax
import numpy as np
import pytest

from vcc_jax.ops.neighbours import _repeated_argmin, smallest
from vcc_jax.ops.platform import plain_smallest, tracing_for


@pytest.mark.parametrize(("m", "count"), [(196, 25), (50, 50), (3, 2)])
@pytest.mark.parametrize("levels", [1, 7, 10**6])
def test_it_equals_a_stable_sort_also_with_ties(m, count, levels):
    values = np.random.default_rng(m).integers(levels, size=(2, 20_000 // m, m)).astype(np.float32) - 3
    expected = np.argsort(values, kind="stable")[..., :count]
    for function in (smallest, plain_smallest, _repeated_argmin):
        np.testing.assert_array_equal(jax.jit(function, static_argnums=1)(values, count), expected)


def test_values_that_are_not_finite_give_places_in_range():
    values = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 0], (800, 50)).astype(np.float32)
    assert set(np.unique(jax.jit(smallest, static_argnums=1)(values, 50))) <= set(range(50))


@pytest.mark.parametrize(
    ("platform", "count", "uses_top_k"), [("cpu", 17, False), ("cuda", 17, True), ("cuda", 9, False)]
)
def test_accelerators_get_their_own_top_k_for_many_places(platform, count, uses_top_k):
    with tracing_for(platform):
        traced = jax.make_jaxpr(smallest, static_argnums=1)(np.zeros((800, 50), np.float32), count)
    assert ("top_k" in str(traced)) == uses_top_k

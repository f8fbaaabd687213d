import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vcc_jax.ops.normalisation import batch_norm


def plain(x, scale, bias):
    axes = tuple(range(x.ndim - 1))
    return (x - x.mean(axes)) / jnp.sqrt(x.var(axes) + 1e-5) * scale + bias


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 5, 4)])
def test_statistics_span_the_real_rows_of_a_named_axis(shape):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 2, *shape)) + 3
    scale, bias = rng.standard_normal((2, 4))
    valid = np.array([[True, True, True], [True, False, False]])
    x[~valid] = 1e6

    def tuned(x, scale, bias):
        y, _ = jax.vmap(lambda x, valid: batch_norm(x, scale, bias, valid, ("n",), 1e-5), axis_name="n")(
            x, valid
        )
        return jnp.sum(y[valid] * weights[valid])

    def expected(x, scale, bias):
        return jnp.sum(plain(x[valid], scale, bias) * weights[valid])

    with jax.enable_x64():
        results = [
            jax.jit(jax.value_and_grad(function, (0, 1, 2)))(x, scale, bias) for function in (tuned, expected)
        ]
    jax.tree.map(lambda found, wanted: np.testing.assert_allclose(found, wanted, atol=1e-10), *results)


def test_nearly_equal_examples_in_a_head_keep_their_variance():
    x = np.array([[100.0], [100.02]], np.float32)
    _, found = batch_norm(x, np.ones(1), np.zeros(1), None, (), 1e-5)
    assert found.variance[0] == pytest.approx(x.astype(float).var(), rel=1e-3)


def test_bfloat16_activations_have_float32_statistics():
    y, found = batch_norm(jnp.ones((2, 3, 3, 4), jnp.bfloat16), np.ones(4), np.zeros(4), None, (), 1e-5)
    assert (y.dtype, found.mean.dtype, found.variance.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)

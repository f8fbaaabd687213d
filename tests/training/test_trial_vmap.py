import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vcc_jax.ops.platform import plain_conv
from vcc_jax.training.packing.trial_vmap import vmap_trials


def gradients(x, kernel, depthwise):
    @jax.jit
    @jax.checkpoint
    def nested(x):
        return plain_conv(x, depthwise, groups=4)

    def loss(kernels):
        hidden = jnp.tanh(plain_conv(x, kernels, stride=2))
        return jnp.sum(jax.lax.cond(hidden.sum() != 0, nested, jnp.sin, hidden) ** 2)

    return jax.grad(loss)(kernel)


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (0, None, None)])
def test_values_are_those_of_vmap_and_no_convolution_is_grouped_by_trial(axes):
    rng, shapes = np.random.default_rng(0), [(2, 8, 8, 2), (3, 3, 2, 4), (3, 3, 1, 4)]
    inputs = [
        rng.normal(size=shape if axis is None else (3, *shape))
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    ours = jax.jit(vmap_trials(gradients, axes, 0, trials=3))
    np.testing.assert_allclose(
        ours(*inputs), jax.jit(jax.vmap(gradients, axes))(*inputs), rtol=1e-3, atol=1e-3
    )
    assert set(re.findall(r"_group_count = (\d+)", ours.lower(*inputs).as_text())) == {"1", "4"}

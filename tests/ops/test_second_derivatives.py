"""The gradient of a penalty on the input's gradient agrees with finite differences, through every kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vcc_jax.ops.convolution import conv
from vcc_jax.ops.distances import Graph, map_normalised
from vcc_jax.ops.elementwise import gelu, scale_gradient
from vcc_jax.ops.maps import overlapping_max_pool
from vcc_jax.ops.neighbours import find_neighbours, neighbour_max
from vcc_jax.ops.normalisation import batch_norm
from vcc_jax.ops.platform import tracing_for


def normed_over_two_shares(x, weights):
    def on_share(rows, valid):
        return batch_norm(rows, weights[0], weights[1], valid, ("share",), 1e-5)[0]

    valid = jnp.array([[True, True], [True, False]])
    return jax.vmap(on_share, axis_name="share")(x, valid)[np.asarray([0, 0, 1]), np.asarray([0, 1, 0])]


def graph(x, weights):
    nodes = gelu(x @ weights)
    compared = Graph(nodes, nodes, x[..., 0], x[..., 0], squared=False)
    distances, _ = map_normalised(lambda features, _: features.mean(-1, keepdims=True), compared)
    return neighbour_max(nodes, find_neighbours(compared, 3, 1)) + distances


# A function of an input and weights, and the shapes of both.
OPERATIONS = {
    "winograd": (conv, (2, 28, 28, 64), (3, 3, 64, 64)),
    "strided": (lambda x, kernel: overlapping_max_pool(conv(x, kernel, 2)), (2, 8, 8, 3), (7, 7, 3, 4)),
    "depthwise": (lambda x, kernel: conv(x, kernel, 1, 4), (2, 6, 6, 4), (3, 3, 1, 4)),
    "batch_norm": (normed_over_two_shares, (2, 2, 3, 3, 4), (2, 4)),
    "head_norm": (normed_over_two_shares, (2, 2, 4), (2, 4)),
    "graph": (graph, (2, 8, 4), (4, 4)),
}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_gradient_of_an_input_gradient_penalty(name, platform):
    operation, *shapes = OPERATIONS[name]
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape) / 4 for shape in shapes)
    direction, step = rng.standard_normal(weights.shape), 1e-6

    def penalty(weights, x):
        # The factor lies before the operation, so that the penalty also depends on its gradient there.
        return jnp.sum(
            jax.grad(lambda x: jnp.sin(operation(x * (1 + weights.sum() / 9), weights)).sum())(x) ** 2
        )

    with jax.enable_x64(), tracing_for(platform):
        differentiate = jax.jit(jax.value_and_grad(penalty))
        found = np.vdot(differentiate(weights, x)[1], direction)
        above, below = (float(differentiate(weights + sign * step * direction, x)[0]) for sign in (1, -1))
    assert found == pytest.approx((above - below) / (2 * step), rel=1e-5)


def test_a_reversed_gradient_is_reversed_at_each_order():
    def reversed_cube(x):
        return scale_gradient(x, -2.0) ** 3

    assert jax.grad(jax.grad(reversed_cube))(1.0) == (-2) ** 2 * 6

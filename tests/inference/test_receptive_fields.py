import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vcc_jax
from vcc_jax.inference.attribution import BICUBIC, Extent
from vcc_jax.inference.model_facts import count_multiplications, extents_of, facts_of
from vcc_jax.ops.maps import overlapping_max_pool, pool
from vcc_jax.runtime.method import Method


def conv(x, size, stride, padding, dilation=1):
    kernel, layout = jnp.ones((size, size, 1, 1)), ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, layout)


LAYERS = [
    lambda x: conv(x, 3, 2, [(1, 1)] * 2),
    lambda x: conv(x, 3, 2, "SAME"),
    lambda x: conv(x, 4, 1, "VALID"),
    lambda x: x + jax.jit(lambda x: conv(x, 3, 1, "SAME", 2))(x),
    lambda x: nn.avg_pool(x, (3, 3), (2, 2), "VALID"),
    lambda x: x[:, 1::2, ::2],
    lambda x: jnp.pad(x, ((0, 0), (2, 0), (0, 1), (0, 0))),
    lambda x: pool(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2], 2, "mean"),
    overlapping_max_pool,
]


@pytest.mark.parametrize("seed", range(8))
def test_a_cell_lies_in_the_middle_of_the_pixels_that_reach_it(seed):
    chosen = np.random.default_rng(seed).permutation(len(LAYERS))[:3]

    def network(x):
        for index in chosen:
            x = LAYERS[index](x)
        return x

    image = jnp.ones((1, 96, 128, 1))
    (extent,) = extents_of(jax.make_jaxpr(network)(image).jaxpr)
    grid = jax.eval_shape(network, image).shape[1:3]
    rows, columns = np.nonzero(jax.jit(jax.grad(lambda x: network(x)[0, 5, 7, 0]))(image)[0, ..., 0])
    cell = extent.cell(grid, 5 * grid[1] + 7)
    assert cell.top + cell.bottom == pytest.approx(rows.min() + rows.max() + 1)
    assert cell.left + cell.right == pytest.approx(columns.min() + columns.max() + 1)


@pytest.mark.parametrize(
    ("preset", "overrides", "shift"),
    [
        # Padded strided convolutions centre a cell on the first pixel of its tile, here of 8 px.
        ("resnet18", {"model.backbone": "resnet10"}, -3.5),
        ("vcc_net_small", {}, -3.5),
        ("vit", {"model.size": "pico"}, 0),
        ("swin", {"model.size": "pico"}, 0),
    ],
)
def test_shipped_models(preset, overrides, shift):
    method = Method.from_config(vcc_jax.get_config(preset, overrides | {"data.image_size": (64, 96)}), 2)
    facts = facts_of(method, method.variable_shapes(), None)
    assert facts.grad_cam == Extent(shift, shift, 64 + shift, 96 + shift)
    if preset == "vcc_net_small":
        assert [graph.left for graph in facts.graphs] == [-1.5, -3.5, -7.5, -15.5]


def test_a_map_is_interpolated_between_the_centres_of_its_cells():
    extent, ramp = Extent(-3.5, 2, 28.5, 34), np.add.outer(np.arange(4.0), 10 * np.arange(4))
    y, x = np.indices((32, 40)) + 0.5
    expected = np.clip((y - 0.5) / 8, 0, 3) + 10 * np.clip((x - 6) / 8, 0, 3)
    np.testing.assert_allclose(extent.enlarge(ramp, (32, 40)), expected, atol=1e-5)
    assert [extent.nearest_cell((4, 4), *place) for place in [(0, 0), (10.5, 4.6), (39, 31)]] == [0, 5, 15]

    between = np.outer([0, 1, 0, 0], [0, 1, 0.9, 0])
    assert extent.enlarge(between, (32, 40), BICUBIC)[8].argmax() == 17  # The cells lie at 14 and 22.


def test_multiplications_are_counted_inside_calls_and_loops():
    def network(x):
        rows = jax.jit(lambda x: conv(x, 3, 2, "SAME"))(x)[0, ..., 0]
        return jax.lax.map(lambda row: row @ jnp.ones((4, 5)), rows)

    assert count_multiplications(jax.make_jaxpr(network)(jnp.ones((1, 8, 8, 1))).jaxpr) == 16 * 9 + 4 * 20

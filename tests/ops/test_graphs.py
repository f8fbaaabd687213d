"""Distances, neighbours and the alignment term against NumPy, whole and in blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vcc_jax.batches.batch import Batch
from vcc_jax.losses.alignment import alignment, alignment_kl
from vcc_jax.ops.distances import Graph
from vcc_jax.ops.neighbours import find_neighbours, nearest, neighbour_max
from vcc_jax.ops.platform import tracing_for

BATCH = Batch(image=None, label=None, valid=np.ones(2, bool), has_gaze=None, domain=None)


@pytest.fixture(autouse=True, scope="module")
def float64():
    with jax.enable_x64():
        yield


def make_graph(n=23, m=20, **fields):
    rng = np.random.default_rng(0)
    arrays = (
        rng.standard_normal((2, n, 6)),
        rng.standard_normal((2, m, 6)),
        rng.random((2, n)),
        rng.random((2, m)),
    )
    return Graph(*map(jnp.asarray, arrays), **fields)


def normalised_distances(graph):
    def unit(x):
        return np.asarray(x) / np.linalg.norm(x, axis=-1, keepdims=True)

    features = np.linalg.norm(unit(graph.nodes)[:, :, None] - unit(graph.candidates)[:, None], axis=-1)
    attention = np.abs(np.asarray(graph.node_attention[:, :, None] - graph.candidate_attention[:, None]))
    matrices = [matrix ** (2 if graph.squared else 1) for matrix in (features, attention)]
    return [np.array([(one - one.min()) / np.ptp(one) for one in matrix]) for matrix in matrices]


@pytest.mark.parametrize(("squared", "block_entries"), [(True, 10**6), (True, 100), (False, 10**6)])
def test_neighbours_and_alignment(squared, block_entries):
    graph = make_graph(squared=squared, block_entries=block_entries)
    d_f, d_a = normalised_distances(graph)
    np.testing.assert_array_equal(find_neighbours(graph, 4, 3, 2.0), np.argsort(d_f + 2 * d_a)[..., :12:3])
    total, count = alignment({"graphs": [graph]}, BATCH)
    assert total / count == pytest.approx(np.mean((d_f - d_a) ** 2), abs=1e-12)


def test_alignment_kl():
    graph = make_graph()
    p, q = (np.exp(-d / 0.2) / np.exp(-d / 0.2).sum(-1, keepdims=True) for d in normalised_distances(graph))
    total, count = alignment_kl({"graphs": [graph]}, BATCH, temperature=0.2)
    assert total / count == pytest.approx(np.sum(q * np.log(q / p), -1).mean(), abs=1e-12)


def alignment_gradient(graph):
    return jax.jit(jax.grad(lambda graph: alignment({"graphs": [graph]}, BATCH).total))(graph)


def test_blocks_give_the_dense_gradient_and_none_reaches_the_attention():
    dense, blocked = alignment_gradient(make_graph()), alignment_gradient(make_graph(block_entries=100))
    assert np.abs(dense.nodes).max() > 1e-4
    np.testing.assert_allclose(blocked.nodes, dense.nodes, atol=1e-14)
    np.testing.assert_allclose(blocked.candidates, dense.candidates, atol=1e-14)
    assert not dense.node_attention.any() and not dense.candidate_attention.any()


def test_a_large_matrix_is_never_whole():
    n, m = 16384, 1024
    graph = jax.eval_shape(lambda: make_graph(n, m))

    def both(graph):
        return alignment_gradient(graph), find_neighbours(graph, 9, 1, 2.0)

    whole = 2 * n * m * 8
    assert jax.jit(both).lower(graph).compile().memory_analysis().temp_size_in_bytes < whole


def test_a_flat_map_leaves_the_features_to_decide_and_adds_nothing():
    graph = make_graph()
    d_f, d_a = normalised_distances(graph)
    graph = graph.replace(
        node_attention=graph.node_attention.at[0].set(0.3),
        candidate_attention=graph.candidate_attention.at[0].set(0.3),
    )
    np.testing.assert_array_equal(find_neighbours(graph, 4, 3, 2.0)[0], np.argsort(d_f[0])[..., :12:3])
    total, count = alignment({"graphs": [graph]}, BATCH)
    assert count == 1 and total == pytest.approx(np.mean((d_f[1] - d_a[1]) ** 2))
    assert not alignment_gradient(graph).nodes[0].any()


def test_euclidean_distance_has_a_finite_gradient_where_nodes_coincide():
    graph = make_graph(m=23, squared=False)
    assert np.isfinite(alignment_gradient(graph.replace(candidates=graph.nodes)).nodes).all()


@pytest.mark.parametrize(
    ("available", "expected"), [(30, range(0, 27, 3)), (20, range(0, 18, 2)), (9, range(9)), (4, range(4))]
)
def test_dilation_gives_way_before_k(available, expected):
    assert nearest(jnp.arange(float(available))[None, None], 9, 3)[0, 0].tolist() == list(expected)


def plain_neighbour_max(candidates, neighbours):
    return jax.vmap(lambda rows, index: rows[index])(candidates, neighbours).max(2)


@jax.jit
def both_maxima(candidates, neighbours, weights):
    def run(function):
        return jax.value_and_grad(lambda rows: jnp.sum(function(rows, neighbours) * weights))(candidates)

    return run(neighbour_max), run(plain_neighbour_max)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_neighbour_max_equals_the_plain_form(platform, seed):
    rng = np.random.default_rng(seed)
    with jax.enable_x64(), tracing_for(platform):
        tuned, plain = both_maxima(
            rng.standard_normal((2, 7, 5)),
            rng.integers(7, size=(2, 11, 3), dtype=np.int32),
            rng.random((2, 11, 5)),
        )
    for found, expected in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)

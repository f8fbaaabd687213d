import numpy as np
import pytest
from scipy.spatial.distance import cdist

from vcc_jax.figures.explanations import view_node
from vcc_jax.inference.attribution import Extent
from vcc_jax.ops.distances import Graph


def scaled(matrix):
    return (matrix - matrix.min()) / np.ptp(matrix)


@pytest.mark.parametrize("block_entries", [2**20, 50])
def test_a_nodes_distances_are_its_row_of_the_scaled_matrices(block_entries):
    rng = np.random.default_rng(0)
    nodes, candidates, own, theirs = (
        rng.normal(size=(48, 5)),
        rng.normal(size=(12, 5)),
        *np.split(rng.random(60), [48]),
    )
    feature = scaled(cdist(nodes, candidates, "cosine"))
    attention = scaled((own[:, None] - theirs) ** 2)
    expected = {"feature": feature, "attention": attention, "fused": feature + 3 * attention}
    used = expected["fused"].argsort()[:, :6:2]
    graph = Graph(nodes, candidates, own, theirs, used, grid=(6, 8), dilation=2, block_entries=block_entries)

    view = view_node([graph], [Extent(-4, -4, 44, 60)], None, x=37, y=5, alpha=3.0)
    assert view.node == 1 * 8 + 5 and list(view.by_distance) == list(expected)
    for name, reach in view.by_distance.items():
        np.testing.assert_allclose(reach.distances, expected[name][13].reshape(3, 4), atol=1e-5)
        assert reach.neighbours.tolist() == expected[name][13].argsort()[:6:2].tolist()

"""What the shipped terms declare about themselves, against how they behave."""

import jax
import numpy as np
import pytest

from vcc_jax import Batch, term
from vcc_jax.batches.examples import blank_summary
from vcc_jax.losses.registry import TERMS, resolve
from vcc_jax.losses.term import traits_of
from vcc_jax.ops.distances import Graph
from vcc_jax.runtime.terms import bind_term

RNG = np.random.default_rng(0)


def draw(*shape):
    return RNG.uniform(0.1, 0.9, (4, *shape)).astype(np.float32)


OUTPUTS = {
    **{name: draw(2) for name in ("logits", "bag_scores", "diffusivity_logits", "time_logits")},
    **{name: draw(12, 12) for name in ("attention", "saliency", "saliency_logits", "log_saliency")},
    **{name: draw(8, 2) for name in ("domain_logits", "patch_logits")},
    **{name: draw() for name in ("real_logit", "generated_logit")},
    **dict.fromkeys(("log_gaze_uncertainty", "log_class_uncertainty", "log_map_scale"), np.float32(0.3)),
    "hard": draw(12, 12, 2),
    "class_maps": draw(3, 3, 2),
    "location_logits": draw(9),
    "graphs": [Graph(draw(5, 3), draw(4, 3), draw(5), draw(4))],
    "head_logits": {"a": draw(2), "b": draw(2)},
    "branches": {"a": draw(8, 3), "b": draw(8, 3)},
    "instance_logits": draw(8, 2, 2),
    "patch_scores": draw(8),
    "patch_weights": {"attention": draw(8)},
    "local_scores": draw(3, 3, 2),
}
BATCH = Batch(
    image=None,
    label=np.int32([0, 1, 1, 1]),
    valid=np.ones(4, bool),
    has_gaze=np.array([True, True, True, False]),
    domain=np.int32([0, 1, 0, 1]),
    gaze=draw(12, 12) ** 3,
    inside=np.ones((4, 12, 12), bool),
    fixations=draw(3, 3),
    patch_valid=draw(8) > 0.25,
)
SUMMARY = jax.tree.map(np.float32, blank_summary((12, 12), 2).replace(class_counts=np.array([3, 7])))


@pytest.mark.parametrize("name", [name for name in TERMS if not bind_term(name, term(name)).asks_for])
def test_a_shipped_term_adds_up_over_rows_and_needs_what_it_declares(name):
    bound = bind_term(name, term(name))

    @jax.jit
    def measure(outputs, batch, summary):
        batch = batch.replace(summary=summary)
        halves = jax.tree.map(
            lambda x: x.reshape(2, 2, *x.shape[1:]) if x.ndim else x[None].repeat(2), outputs
        )
        rows = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), batch.replace(summary=None))
        parts = jax.vmap(lambda outputs, batch: bound(outputs, batch.replace(summary=summary)))(halves, rows)
        lacking = batch.replace(fixations=0 * batch.fixations), batch.replace(has_gaze=batch.has_gaze & False)
        return bound(outputs, batch), parts, [bound(outputs, each).count for each in lacking]

    whole, parts, (without_fixations, without_gaze) = measure(OUTPUTS, BATCH, SUMMARY)
    assert bound.per_example and whole.count > 0
    np.testing.assert_allclose(np.sum(parts, 1), whole, rtol=1e-4, atol=1e-6)
    needs = "nothing" if without_gaze else "gaze" if without_fixations else "fixations"
    assert traits_of(resolve(name)).needs == needs

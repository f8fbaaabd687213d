"""The `vcc_net` preset's loss, on the smallest ViG."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vcc_jax
from vcc_jax.layers.context import Context
from vcc_jax.ops.elementwise import safe_divide
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.terms import bind_term

SMALL = {"model.size": "pico", "model.head": (8,), "data.image_size": (32, 64), "precision": "float64"}
CONFIG = vcc_jax.get_config("vcc_net", SMALL)
METHOD = Method.from_config(CONFIG, classes=3)
ALL_TERMS = dict.fromkeys(CONFIG.loss, 1.0)


@pytest.fixture(scope="module")
def variables():
    return METHOD.initial_variables(0)


@pytest.fixture(scope="module")
def examples():
    image = np.random.default_rng(0).integers(2**16, size=(3, 32, 64, 3), dtype=np.uint16)
    return METHOD.blank_examples(3) | {"image": image}


@pytest.fixture(scope="module")
def run(variables):
    def loss(params, examples, weights):
        batch = METHOD.batch(examples, None)
        outputs, _ = METHOD.model.apply(
            variables | {"params": params}, batch, Context(train=True), mutable=["batch_stats"]
        )
        terms = {
            name: safe_divide(*bind_term(name, entry)(outputs, batch)) for name, entry in CONFIG.loss.items()
        }
        return sum(weights[name] * terms[name] for name in terms), (
            terms,
            [graph.neighbours for graph in outputs["graphs"]],
        )

    compiled = jax.jit(jax.grad(loss, has_aux=True))

    def call(*arguments):
        with METHOD.numerics():
            return jax.device_get(compiled(*arguments))

    return call


def test_alignment_gradient_agrees_with_finite_differences(run, variables, examples):
    params, only_alignment = variables["params"], dict.fromkeys(CONFIG.loss, 0.0) | {"align": 1.0}
    gradients, (_, neighbours) = run(params, examples, only_alignment)
    assert not any(gradient.any() for gradient in jax.tree.leaves(gradients["generator"]))
    rng = np.random.default_rng(1)
    for _ in range(3):
        direction = jax.tree.map(lambda value: rng.standard_normal(value.shape), params["classifier"])
        values = []
        for step in (1e-8, -1e-8):
            moved = jax.tree.map(
                lambda value, change, step=step: value + step * change, params["classifier"], direction
            )
            _, (terms, found) = run(params | {"classifier": moved}, examples, only_alignment)
            jax.tree.map(np.testing.assert_array_equal, found, neighbours)
            values.append(terms["align"])
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients["classifier"], direction)))
        assert abs(slope) > 1e-3
        assert slope == pytest.approx((values[0] - values[1]) / 2e-8, rel=1e-5)


@pytest.mark.parametrize("case", ["flat attention", "blank image", "no gaze"])
def test_hard_cases_give_finite_losses_and_gradients(case, run, variables, examples):
    params = jax.tree.map(np.copy, variables["params"])
    if case == "flat attention":
        params["generator"]["soft"]["head"]["out_bias"][:] = -1e3
    elif case == "blank image":
        examples = examples | {"image": np.zeros_like(examples["image"])}
    else:
        examples = examples | {"has_gaze": np.zeros(3, bool), "gaze": np.full_like(examples["gaze"], np.nan)}
    gradients, (terms, _) = run(params, examples, ALL_TERMS)
    assert all(np.isfinite(value).all() for value in jax.tree.leaves((gradients, terms)))
    assert terms["cls"] > 0
    assert (terms["align"] == 0) == (case == "flat attention")
    assert (terms["soft"] == terms["hard"] == 0) == (case == "no gaze")


@pytest.mark.parametrize(("size", "blocks", "width"), [("ti", 12, 384), ("m", 22, 768), ("b", 24, 1024)])
def test_the_published_sizes_take_any_multiple_of_32(size, blocks, width):
    sizes = {
        "model.size": size,
        "model.generator": "none",
        "model.attention": "reader",
        "data.image_size": (96, 160),
    }
    method = Method.from_config(vcc_jax.get_config("vcc_net", sizes), classes=5)
    outputs = jax.eval_shape(method.predict, method.variable_shapes(), method.blank_examples(2), None)
    assert outputs["probabilities"].shape == (2, 5) and outputs["features"].shape == (2, 3, 5, width)
    assert len(outputs["graphs"]) == blocks


def test_other_sizes_are_refused():
    with pytest.raises(vcc_jax.UserError, match="multiple of 32"):
        Method.from_config(vcc_jax.get_config("vcc_net", {"data.image_size": 100}), 2).variable_shapes()


def test_bfloat16_keeps_parameters_distances_and_outputs_in_float32():
    method = Method.from_config(vcc_jax.get_config("vcc_net", SMALL | {"precision": "bfloat16"}), 2)
    shapes = method.variable_shapes()
    outputs = jax.eval_shape(method.predict, shapes, method.blank_examples(2), None)
    batch = method.batch(method.blank_examples(2), None)
    term = jax.eval_shape(bind_term("align", CONFIG.loss.align), outputs, batch)
    assert outputs["features"].dtype == jnp.bfloat16
    wide = jax.tree.leaves((shapes, term, outputs["logits"], outputs["attention"]))
    assert {leaf.dtype for leaf in wide} == {np.dtype(np.float32)}


def test_initial_weights_follow_the_seed_and_he_normal(variables):
    again, other = METHOD.initial_variables(0), METHOD.initial_variables(1)
    jax.tree.map(np.testing.assert_array_equal, variables, again)
    ours, theirs = (tree["params"]["classifier"]["down3"]["conv"]["kernel"] for tree in (variables, other))
    assert ours.std() == pytest.approx(np.sqrt(2 / (9 * 16)), rel=0.05)
    assert not np.allclose(ours, theirs)
    assert not np.allclose(ours, variables["params"]["generator"]["encoder"]["down3"]["conv"]["kernel"])

"""The full model against values measured from the authors' code, in float64, with both sets of kernels.

The accelerators' kernels are executed on this CPU. Both sets are compiled as users compile them, because the
optimiser changes how values round, and because unoptimised float64 convolutions take minutes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support.golden import golden_shapes, golden_state_dict, golden_values

import vcc_jax
from vcc_jax.batches.examples import blank_summary
from vcc_jax.layers.context import Context
from vcc_jax.ops.platform import tracing_for
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.terms import bind_term
from vcc_jax.weights.transfer import fill
from vcc_jax.weights.vig_names import vcc_net_names

GOLDEN = golden_values()
CONFIG = vcc_jax.get_config("vcc_net_released", {"precision": "float64"})
METHOD = Method.from_config(CONFIG, classes=2)
PLATFORMS = ["cpu", "cuda"]
# XLA's defaults for the flags that conftest.py changes.
DEFAULT_FLAGS = {"xla_backend_optimization_level": 3}
if jax.__version__.startswith("0.10."):
    DEFAULT_FLAGS["xla_cpu_use_fusion_emitters"] = True


def assert_close(found, key):
    np.testing.assert_allclose(found, GOLDEN[key], rtol=0, atol=1e-9, err_msg=key)


@pytest.fixture(scope="module")
def variables():
    return METHOD.cast(fill(METHOD.variable_shapes(), "", vcc_net_names().get, golden_state_dict(), "golden"))


@pytest.fixture(scope="module")
def examples():
    return METHOD.blank_examples(3) | {
        "image": np.repeat(GOLDEN["images"].reshape(3, 224, 224, -1), 3, -1)[..., :3].astype(np.uint16) * 257,
        "gaze": GOLDEN["attention"] / 255,
        "label": GOLDEN["labels"].astype(np.int32),
    }


def test_parameter_counts(variables):
    sizes = {part: sum(x.size for x in jax.tree.leaves(tree)) for part, tree in variables["params"].items()}
    assert sizes["generator"] == 53_209_545
    assert sizes["classifier"] + sizes["head"] == 27_382_554


@pytest.mark.parametrize("platform", PLATFORMS)
def test_prediction_mode(variables, examples, platform):
    def is_compared(module, method):
        return method == "__call__" and (module.name or "").startswith(("stem", "block"))

    @jax.jit(compiler_options=DEFAULT_FLAGS)
    def run(variables, examples):
        batch, context = METHOD.batch(examples, None), Context(all_outputs=True)
        return METHOD.model.apply(variables, batch, context, capture_intermediates=is_compared)

    with METHOD.numerics(), tracing_for(platform):
        outputs, captured = jax.device_get(run(variables, examples))
    assert_close(outputs["logits"], "eval/logits")
    assert_close(outputs["aux_logits"], "eval/aux_logits")
    assert_close(outputs["soft"][:, ::7, ::7], "eval/soft")
    assert_close(outputs["hard"][:, ::7, ::7, 1], "eval/hard")
    parts = captured["intermediates"]
    for name, encoder in {
        "generator": parts["generator"]["encoder"],
        "classifier": parts["classifier"],
    }.items():
        assert_close(encoder["stem"]["__call__"][0][0].mean((0, 1)), f"eval/{name}_stem")
        for block in range(12):
            assert_close(
                encoder[f"block{block}"]["__call__"][0][0][0].mean((0, 1)), f"eval/{name}_block{block}"
            )
    np.testing.assert_array_equal(outputs["graphs"][0].neighbours[0, ::49], GOLDEN["eval/neighbours_block0"])
    np.testing.assert_array_equal(outputs["graphs"][11].neighbours[0], GOLDEN["eval/neighbours_block11"])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_training_mode(variables, examples, platform):
    def loss(params, statistics, examples):
        batch = METHOD.batch(examples, blank_summary(METHOD.canvas, 2))
        outputs, changed = METHOD.model.apply(
            {"params": params, "batch_stats": statistics}, batch, Context(train=True), mutable=["batch_stats"]
        )
        terms = {
            name: jnp.divide(*bind_term(name, entry)(outputs, batch)) for name, entry in CONFIG.loss.items()
        }
        total = sum(CONFIG.loss[name].weight * value for name, value in terms.items())
        return total, (terms | {"total": total}, outputs["logits"], changed["batch_stats"])

    with METHOD.numerics(), tracing_for(platform):
        run = jax.jit(jax.grad(loss, has_aux=True), compiler_options=DEFAULT_FLAGS)
        gradients, (terms, logits, statistics) = jax.device_get(
            run(variables["params"], variables["batch_stats"], examples)
        )
    assert_close(logits, "train/logits")
    for name in ("cls", "aux", "soft", "hard", "align", "total"):
        assert_close(terms[name], f"train/loss_{name}")
    assert_close(statistics["head"]["hidden2"]["norm"]["mean"], "train/running_mean")
    assert_close(statistics["head"]["hidden2"]["norm"]["variance"], "train/running_var")

    names = vcc_net_names()
    norms = {
        names[path][0]: np.linalg.norm(value) for path, value in flatten_dict(gradients, sep="/").items()
    }
    found = np.array([norms.get(name, np.nan) for name in golden_shapes()])
    cancelled = GOLDEN["train/grad_norms"] < 1e-9
    assert (found[cancelled] < 1e-9).all()
    np.testing.assert_allclose(found[~cancelled], GOLDEN["train/grad_norms"][~cancelled], rtol=1e-6)

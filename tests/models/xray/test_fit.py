"""Each chest X-ray method learns a small set through the real training step, then predicts as it should."""

import jax
import numpy as np
import pytest
from einops import reduce
from support.xray import examples, smallest, steps_of, train_on, without_gaze

from vcc_jax.layers.context import Context

# The other presets differ from these only in their backbone, or are gaze_mtl without its further heads.
PLAIN = ["vit", "swin", "vig", "eg_vit", "gaze_gnn", "gaze_mtl"]
WITH_MAP = ["m_sen", "eml_net", "deepgaze", "ga_net18", "iaa", "effnet_gg"]


def fullest_quarter(maps):
    return reduce(maps, "b (i h) (j w) -> b (i j)", "sum", i=2, j=2).argmax(1).tolist()


@pytest.mark.parametrize("preset", PLAIN + WITH_MAP)
def test_fits_and_predicts(preset):
    size = 128 if preset in ("ga_net18", "iaa") else 64  # Their terms need a last map finer than 2x2.
    method, summary, (*_, step) = steps_of(smallest(preset, {"data.image_size": size}))
    data = examples(method.canvas)
    state, history = train_on(step, method.initial_variables(0), data, 50)
    for name in set(step.stage.terms) - {"adversarial"}:  # Its two sides pull against each other.
        assert history[-1][f"loss/{name}"] < history[0][f"loss/{name}"] - 0.02, name

    variables = state.variables
    predict = jax.jit(lambda own, given, probe: method.predict(own, given, summary, Context(probe=probe)))
    no_probe = np.zeros(jax.eval_shape(predict, variables, data, None)["features"].shape, np.float32)
    outputs = jax.device_get(predict(variables, data, no_probe))
    assert (outputs["probabilities"].argmax(1) == data["label"]).all()

    probed = predict(variables, data, np.random.default_rng(0).random(no_probe.shape, np.float32))
    assert np.abs(probed["logits"] - outputs["logits"]).max() > 1e-4, (
        "Grad-CAM needs a gradient at the features"
    )

    blind = predict(variables, without_gaze(data) | {"label": 1 - data["label"]}, no_probe)
    assert method.needs_gaze() == (preset == "gaze_gnn")
    assert np.array_equal(blind["logits"], outputs["logits"]) != method.needs_gaze()

    assert ("attention" in outputs) == (preset in WITH_MAP)
    if preset in WITH_MAP:
        attention = outputs["attention"]
        assert np.array_equal(blind["attention"], attention)
        assert attention.shape == data["gaze"].shape and attention.min() >= 0 and attention.max() <= 1 + 1e-6
        assert fullest_quarter(attention) == fullest_quarter(data["gaze"])

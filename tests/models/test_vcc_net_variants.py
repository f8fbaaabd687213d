"""VCC-Net's ablations, and a reader's gaze at prediction."""

import csv

import jax
import numpy as np
import pytest
from support.tiny import EXAMPLE_DATA, vcc_json
from support.xray import examples, smallest, steps_of, trace_training, without_gaze

from vcc_jax.errors import UserError

# At the tiny run's own size, every candidate is a neighbour whatever the attention.
LARGER = "data.image_size=64"
NO_DECODERS = {"loss.soft": None, "loss.hard": None, "loss.aux": None}
VARIANTS = {
    "cnn": {"model.generator": "cnn"},
    "gnn": {"model.generator": "gnn"},
    "none": {"model.generator": "none", "model.attention": "none", "loss.align": None} | NO_DECODERS,
    "random": {"model.generator": "none", "model.attention": "random"} | NO_DECODERS,
    "reader": {"model.generator": "none", "model.attention": "reader"} | NO_DECODERS,
    "sum": {"model.attention": "sum"},
    "m_sen": {"model.generator": "m_sen", "loss.adversarial.function": "saliency_adversarial"}
    | {"loss.soft.function": "saliency_bce", "loss.hard": None, "loss.aux": None},
    "eml_net": {
        "model.generator": "eml_net",
        "loss.soft.function": "saliency_kl_cc_nss",
        "loss.hard": None,
        "loss.aux": None,
    },
    "deepgaze": {
        "model.generator": "deepgaze",
        "loss.soft.function": "saliency_likelihood",
        "loss.hard": None,
        "loss.aux": None,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_term_of_a_variant_trains(variant):
    config = smallest("vcc_net", VARIANTS[variant])
    assert trace_training(config) == set(config.loss)


def test_generated_attention_without_a_generator_is_refused():
    with pytest.raises(UserError, match=r"model\.attention=none"):
        trace_training(smallest("vcc_net", {"model.generator": "none"}))


def test_each_source_of_attention_reaches_the_graph():
    method, summary, _ = steps_of(smallest("vcc_net", {"model.generator": "eml_net"}))
    variables, data = method.initial_variables(0), examples()
    data["has_gaze"][0] = False

    @jax.jit
    def predict(variables, data):
        sources = ("generated", "reader", "sum", "random")
        return {name: method.with_model(attention=name).predict(variables, data, summary) for name in sources}

    found, blind = jax.device_get((predict(variables, data), predict(variables, without_gaze(data))))
    maps = {name: outputs["graph_attention"] for name, outputs in found.items()}
    reader = data["gaze"] * data["has_gaze"][:, None, None]
    np.testing.assert_array_equal(maps["generated"], found["generated"]["attention"])
    np.testing.assert_array_equal(maps["reader"], reader)
    np.testing.assert_allclose(maps["sum"], maps["generated"] + reader, atol=1e-6)
    assert (
        maps["random"].std() == pytest.approx(12**-0.5, abs=0.01)
        and (maps["random"] == maps["random"][0]).all()
    )
    for name, outputs in found.items():
        same = np.array_equal(outputs["logits"], blind[name]["logits"])
        assert same != method.with_model(attention=name).needs_gaze(), name
    np.testing.assert_allclose(blind["sum"]["logits"], found["generated"]["logits"], atol=1e-6)


def test_gaze_changes_a_trained_run_only_for_the_images_that_have_it(tiny_run, capsys, tmp_path):
    images = [EXAMPLE_DATA / "images" / f"case000{number}.png" for number in range(6)]
    (gaze := tmp_path / "gaze.csv").write_text("id,x,y\ncase0001,0.3,0.3\ncase0001,0.7,0.6\n")
    plain = vcc_json(capsys, "predict", tiny_run, *images, LARGER)
    helped = vcc_json(capsys, "predict", tiny_run, *images, LARGER, "--gaze", gaze)
    gaps = [
        abs(np.subtract(*([*row["probabilities"].values()] for row in pair))).max()
        for pair in zip(plain, helped, strict=True)
    ]
    assert [gap > 1e-6 for gap in gaps] == [row["used_gaze"] for row in helped] == [False, True, *[False] * 4]


def test_evaluate_with_gaze_scores_other_predictions_and_the_same_generated_maps(tiny_run, capsys, tmp_path):
    results, rows = [], []
    for name, options in {"plain": [], "helped": ["--gaze"]}.items():
        arguments = "--data", EXAMPLE_DATA, "--split", "all", "--out", tmp_path / name, *options
        results.append(vcc_json(capsys, "evaluate", tiny_run, LARGER, *arguments))
        rows.append(list(csv.reader((tmp_path / name / "predictions.csv").read_text().splitlines())))
    assert rows[0] != rows[1] and [result["gaze"] for result in results] == [False, True]
    plain, helped = (result["metrics"]["attention_cc"]["value"] for result in results)
    assert helped == pytest.approx(plain, abs=1e-6)

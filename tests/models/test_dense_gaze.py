"""`dense_gaze` and its term, against sums worked in NumPy, and what training makes of a marker."""

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import special
from support.bags import random_like
from support.squares import squares_with_gaze

import vcc_jax
from vcc_jax import Batch
from vcc_jax.batches.examples import blank_summary
from vcc_jax.figures.explanations import Choices, Explainer
from vcc_jax.figures.subjects import read_subject
from vcc_jax.losses.local_scores import gazed_evidence
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.multi_label import MultiLabel
from vcc_jax.tasks.single_label import SingleLabel

TINY = {"pretrained": "none", "model.backbone": "resnet_pico", "model.stride": 8, "data.image_size": 32}
RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(4, 2, 2, 3)).astype(np.float32)
GAZE = RNG.random((4, 4, 4), np.float32) ** 2
BATCH = Batch(
    image=None,
    label=np.int32([0, 2, 1, 1]),
    valid=np.array([True, True, True, False]),
    has_gaze=np.array([True, True, False, True]),
    domain=np.zeros(4, np.int32),
    gaze=np.where(np.arange(4)[:, None, None] == 2, np.nan, GAZE),
    mask=GAZE > 0.5,
    has_mask=np.array([False, False, True, True]),
    summary=blank_summary((4, 4), 3),  # Class 0 means "no finding".
)


def surprise(maps, row, label):
    cells = maps[row].reshape(2, 2, 2, 2).mean((1, 3))
    return -np.log((special.softmax(SCORES[row, ..., label]) * (cells / cells.max()) ** 3).sum())


@pytest.mark.parametrize(
    ("changes", "target", "counted", "count"),
    [
        ({}, "gaze", [(1, 2)], 2),
        ({}, "mask", [(2, 1)], 2),
        ({"summary": BATCH.summary.replace(negative=np.zeros(3))}, "gaze", [(0, 0), (1, 2)], 2),
        (
            {"label": np.float32([[1, 0, 1], [np.nan, 1, 0], [1, 1, 1], [1, 1, 1]]), "multi_label": True},
            "gaze",
            [(0, 0), (0, 2), (1, 1)],
            5,
        ),
    ],
)
def test_the_term_is_the_log_share_of_each_findings_evidence_under_the_map(changes, target, counted, count):
    def measure(scores):
        return gazed_evidence({"local_scores": scores}, BATCH.replace(**changes), target=target)

    (total, found), slopes = jax.jit(jax.value_and_grad(measure, has_aux=True))(SCORES)
    maps = BATCH.mask if target == "mask" else GAZE
    assert (total, found) == pytest.approx((sum(surprise(maps, *pair) for pair in counted), count), rel=1e-5)
    assert np.argwhere(np.abs(slopes).sum((1, 2)) > 1e-6).tolist() == [list(pair) for pair in counted]


@pytest.mark.parametrize("task", [SingleLabel, MultiLabel])
def test_the_logits_are_made_of_the_map_alone_without_padding_or_gaze(task):
    method = Method.from_config(vcc_jax.get_config("dense_gaze", TINY), 3, task=task)
    variables = method.cast(random_like(method.variable_shapes()))
    examples = method.blank_examples(1)
    examples["inside"][:, 16:] = False
    examples["gaze"] *= np.nan
    outputs = jax.jit(method.predict)(variables, examples, method.cast(blank_summary((32, 32), 3)))

    evidence = np.exp(outputs["local_scores"][0])
    assert evidence.shape == (4, 4, 3) and evidence[2:].max() < 1e-8
    placed = slice(0 if task is MultiLabel else 1, None)
    expected = 4 * variables["params"]["bias"]
    expected[placed] += 2 * np.log(evidence[:2, :, placed].mean((0, 1)) / special.expit(-1.25))
    np.testing.assert_allclose(outputs["logits"][0], expected, atol=1e-5)
    assert evidence[..., 0].any() == (task is MultiLabel)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The data, and by the weight of gaze a run whose positive training cases all had a marker."""
    data, folder = squares_with_gaze(100), tmp_path_factory.mktemp("dense")
    keys = TINY | {
        "data.marker": 1.0,
        "data.marker_shape": "square",
        "data.test_share": 0.4,
        "model.stride": 4,
    }
    keys |= {"train.steps": 100, "train.learning_rate": 0.01, "train.loggers": ()}
    return data, {
        weight: vcc_jax.train(
            "dense_gaze", data=data, out=folder / str(weight), overrides=keys | {"loss.gaze.weight": weight}
        )
        for weight in (0, 8)
    }


def test_with_gaze_it_ignores_a_marker_that_it_follows_without(marked):
    data, runs = marked
    plain, guided = (
        vcc_jax.evaluate(run, data=data, explain=0, terms=False)["metrics"]["robust_auc"]["value"]
        for run in runs.values()
    )
    assert plain < 0.8 and guided > 0.95, (plain, guided)


def test_explain_draws_the_map_of_the_class_that_is_asked_for(marked, tmp_path):
    (images, _, gaze), runs = marked
    Image.fromarray(images[1]).save(tmp_path / "positive.png")
    predictor = vcc_jax.load(runs[8])
    subject, explain = (
        read_subject(tmp_path / "positive.png", predictor.settings.data),
        Explainer(predictor, ""),
    )
    absent, present = (
        explain(subject, Choices(name, maps=("local_scores",))).maps for name in predictor.classes
    )
    assert not absent["local_scores"].any()
    on_square, elsewhere = (present["local_scores"][gaze[1] == level].mean() for level in (1, 0))
    assert on_square > 3 * elsewhere
    np.testing.assert_allclose(present["local_scores"], present["attention"], atol=1e-5)

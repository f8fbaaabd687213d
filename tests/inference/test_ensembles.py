"""Ensembles of runs, and outputs by name."""

import numpy as np
import pytest
from support.seen import rows_of
from support.tiny import EXAMPLE_DATA, LINEAR, vcc, vcc_json
from support.untrained import linear_predictor

import vcc_jax
from vcc_jax.errors import UserError
from vcc_jax.files import write_csv

LABELS = rows_of(EXAMPLE_DATA / "labels.csv")
TEST = [row for row in LABELS if row["split"] == "test"]
IMAGES = [EXAMPLE_DATA / row["image"] for row in TEST]
KERNEL = [[1, -1], [0, 2], [3, 0]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The second has another image size, and trained on the first one's first test case."""
    folder = tmp_path_factory.mktemp("members")
    moved = [row | {"split": "train"} if row == TEST[0] else row for row in LABELS]
    cells = [[row["id"], EXAMPLE_DATA / row["image"], row["label"], row["split"]] for row in moved]
    write_csv(folder / "data" / "labels.csv", ["id", "image", "label", "split"], cells)
    other = {"data.image_size": 8, "loss.soft": None, "train.steps": 1}
    return [
        vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=folder / "first").path,
        vcc_jax.train(LINEAR, data=folder / "data", out=folder / "second", overrides=other).path,
    ]


def probabilities(predictions):
    return np.array([list(one.probabilities.values()) for one in predictions])


def test_an_ensemble_predicts_the_mean_of_its_members(runs, capsys):
    each = [vcc_jax.load(run).predict(IMAGES) for run in runs]
    together = vcc_jax.load(runs).predict(IMAGES)
    np.testing.assert_allclose(
        probabilities(together), np.mean(list(map(probabilities, each)), axis=0), atol=1e-6
    )
    np.testing.assert_allclose(together[0].attention, (each[0][0].attention + each[1][0].attention) / 2)
    printed = vcc_json(capsys, "predict", *runs, *IMAGES)
    assert [one["probabilities"] for one in printed] == [one.probabilities for one in together]


@pytest.mark.parametrize("order", [1, -1])
def test_a_case_that_any_member_saw_is_no_test_case(order, runs, tmp_path, capsys):
    result = vcc_json(capsys, "evaluate", *runs[::order], "--data", EXAMPLE_DATA, "--out", tmp_path)
    rows = rows_of(tmp_path / "predictions.csv")
    assert [row["id"] for row in rows] == [row["id"] for row in TEST[1:]]
    expected = probabilities(vcc_jax.load(runs).predict(IMAGES))[1:, 1]
    assert [float(row["p_nodule"]) for row in rows] == pytest.approx(expected, abs=1e-6)
    thresholds = [vcc_jax.load(run).thresholds["nodule"] for run in runs]
    assert result["threshold"] == pytest.approx(np.mean(thresholds))
    assert result["members"] == ["first", "second"][::order]
    assert (
        vcc_jax.compare([tmp_path])["methods"][0]["metrics"]["auc"]["value"]
        == result["metrics"]["auc"]["value"]
    )


def test_an_ensemble_writes_nothing_into_its_members(runs):
    assert vcc_jax.evaluate(runs, data=EXAMPLE_DATA)["n"] == len(TEST) - 1
    assert not list(runs[0].parent.glob("*/evaluation*"))
    with pytest.raises(UserError, match="belongs to another run"):
        vcc_jax.evaluate(runs, data=EXAMPLE_DATA, out=runs[0])


def test_members_need_one_task_and_count_once(runs, tmp_path):
    with pytest.raises(UserError, match="twice"):
        vcc_jax.load([runs[0], runs[0]])
    with pytest.raises(UserError, match=r"one task, but .* normal, nodule.* a, b"):
        vcc_jax.load([runs[0], linear_predictor(tmp_path, KERNEL, classes=("a", "b"))])


def test_any_output_is_given_by_name(tmp_path, capsys):
    predictor = linear_predictor(tmp_path / "run", KERNEL)
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    (one,) = predictor.predict(image, outputs=["features", "logits"])
    features = image.reshape(8, 4, 8, 4, 3).mean((1, 3)) / 255
    np.testing.assert_allclose(one.outputs["features"], features, atol=1e-5)
    np.testing.assert_allclose(one.outputs["logits"], features.mean((0, 1)) @ KERNEL, atol=1e-5)
    with pytest.raises(UserError, match=r"no output 'feature'.*features"):
        predictor.predict(image, outputs=["feature"])


def test_the_command_saves_each_members_outputs(runs, tmp_path, capsys):
    assert vcc(capsys, "predict", runs[0], *IMAGES, "--outputs", "logits")[0] == 2
    printed = vcc_json(
        capsys, "predict", *runs, *IMAGES, "--outputs", "logits,attention", "--save", tmp_path / "a.npz"
    )
    with np.load(tmp_path / "a.npz") as saved:
        assert list(saved["images"]) == list(map(str, IMAGES)) and list(saved["classes"]) == [
            "normal",
            "nodule",
        ]
        assert saved["attention/0"].shape == (6, 16, 16) and saved["attention/1"].shape == (6, 8, 8)
        np.testing.assert_allclose(saved["logits/1"], [one["outputs"]["logits/1"] for one in printed])

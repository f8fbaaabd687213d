import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from support.station import post, resting_at
from support.tiny import EXAMPLE_DATA

import vcc_jax
from vcc_jax import Station, UserError
from vcc_jax.data.records import Frame
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.station.assistant import Assistant
from vcc_jax.tables import read_table


def test_the_model_comes_after_the_readers_answer_and_both_answers_are_kept(tiny_run, tmp_path):
    with contextlib.closing(Station(EXAMPLE_DATA, tmp_path, run=tiny_run, port=0, shuffle=False)) as station:
        client, (first, second), image = (
            station.app.test_client(),
            station.study.classes,
            station.study.entries[0].image,
        )
        assert (
            post(client, 0, "model").status_code == post(client, 0, "review", label=first).status_code == 403
        )
        ((x, y, seconds, _),) = post(client, 0, "answer", label=first, trace=resting_at(9, 20)).json["stays"]
        assert post(client, 0, "model", reader="bo").status_code == 403
        assert client.post("/api/session", json={"reader": "ann"}).json["queue"][0]["answer"] == first
        opinions = post(client, 0, "model").json["opinions"]
        post(client, 0, "review", label=second)
        assert post(client, 0, "review", label=first).status_code == 409
        assert client.post("/api/session", json={"reader": "ann"}).json["queue"][0]["number"] == 1
        post(client, 1, "answer", label=first, trace=[])
        assert list(post(client, 1, "model").json["opinions"]) == ["alone"]

    predictor = vcc_jax.load(tiny_run)
    (alone,), (helped,) = (
        predictor.predict([image]),
        predictor.predict([image], [Fixations.of([x], [y], seconds)]),
    )
    assert opinions["alone"]["probabilities"] == alone.probabilities
    assert opinions["with_trace"]["probabilities"] == helped.probabilities
    shown = np.array(opinions["alone"]["attention"])
    enlarged = np.asarray(Image.fromarray(alone.attention).resize(shown.shape, Image.Resampling.BILINEAR))
    assert np.corrcoef(shown.ravel(), enlarged.ravel())[0, 1] > 0.95
    row = next(read_table(tmp_path / "answers.csv").rows())
    assert [row[key] for key in ("before", "after", "model")] == [first, second, alone.label]
    assert read_table(tmp_path / "labels.csv").text("reader_label") == [first, first]


def test_readers_choose_among_the_runs_classes(tiny_run, tmp_path):
    with pytest.raises(UserError, match="run's classes"):
        Station(EXAMPLE_DATA, tmp_path, run=tiny_run, classes=["a", "b"], port=0)


def test_a_bags_windows_are_drawn_on_the_image_by_their_weights():
    outputs = {
        "windows": np.array([[32, 0, 32], [64, 96, 32], [32, 32, 32]]),
        "patch_valid": np.array([True, True, False]),
        "patch_weights": {"one": np.array([0.9, 0.1, 0]), "two": np.array([0.7, 0.3, 0])},
    }
    prediction = SimpleNamespace(
        probabilities={}, outputs=outputs, frame=Frame((500, 1000), (128, 128), (64, 128))
    )
    predictor = SimpleNamespace(needs_gaze=True, uses_gaze=True, predict=lambda images, gaze: [prediction])
    with contextlib.closing(Assistant(predictor, "run")) as assistant:
        opinions = assistant.opinions("a.png", SimpleNamespace(stays=[[0.1, 0.2, 1, 0]]))
    assert list(opinions) == ["with_trace"]
    expected = np.kron([[255, 0, 0, 0], [0, 0, 0, 64]], np.ones((32, 32)))
    assert_allclose(opinions["with_trace"].attention, expected, atol=1)

"""Absolute paths among the options of terms, metrics and augmentations."""

import numpy as np
import pytest
from support.tiny import EXAMPLE_DATA, LINEAR

import vcc_jax


def scaled(outputs, batch, *, file):
    return vcc_jax.Term.mean_of(float(file.read_text()) + 0 * outputs["logits"][:, 0], batch.valid)


def constant(labels, probabilities, *, files):
    return sum(map(np.loadtxt, files))


def unchanged(batch, key, *, file):
    return batch


@pytest.mark.slow
def test_a_run_stores_no_path_but_its_trainer_still_gets_the_scores(tmp_path, monkeypatch):
    (file := tmp_path / "number.txt").write_text("3")
    config = vcc_jax.get_config(LINEAR, {"train.steps": 1, "train.loggers": ()})
    config.loss.own = vcc_jax.term(scaled, file=file)
    config.metrics.own = vcc_jax.metric(constant, files=(str(file), str(file)))
    config.augment.own = vcc_jax.augmentation(unchanged, file=str(file))
    run = vcc_jax.train(config, data=EXAMPLE_DATA, out=tmp_path / "run")
    assert str(tmp_path) not in run.info_file.read_text()
    metrics = vcc_jax.evaluate(run, data=EXAMPLE_DATA, explain=0)["metrics"]
    assert (metrics["loss/own"]["value"], metrics["own"]["value"]) == pytest.approx((3, 6))

    monkeypatch.setenv("VCC_CACHE", str(tmp_path / "another user's cache"))
    result = vcc_jax.evaluate(run, data=EXAMPLE_DATA, explain=0, trust_code=True)
    assert any("loss/own" in note and "number.txt lay on the machine" in note for note in result["notes"])

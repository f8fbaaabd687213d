"""Multi-label and ordinal runs through every command that reads a run."""

import jax
import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from support.findings import FINDINGS, GRADES, copy_with_findings_and_grades
from support.seen import rows_of
from support.tiny import LINEAR, vcc, vcc_json

import vcc_jax


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return copy_with_findings_and_grades(tmp_path_factory.mktemp("tasks") / "data")


@pytest.fixture(scope="module")
def findings(data):
    return vcc_jax.train(LINEAR, data=data, out=data.parent / "findings", overrides=FINDINGS).path


def test_findings_are_scored_where_they_are_known(findings, data, capsys):
    result = vcc_json(capsys, "evaluate", findings, "--data", data, "--explain", 0)
    rows, aucs = rows_of(findings / "predictions.csv"), []
    for name in ("nodule", "Pleural Effusion"):
        known = [row for row in rows if row[f"label_{name}"]]
        truth, stated = ([float(row[kind + name]) for row in known] for kind in ("label_", "p_"))
        aucs.append(roc_auc_score(truth, stated))
        own = result["findings"][name]
        assert own["n"] == len(known) and 0 < own["threshold"] < 1
        assert own["metrics"]["auc"]["value"] == pytest.approx(aucs[-1])
    assert len(known) < len(rows)
    assert result["metrics"]["auc"]["value"] == pytest.approx(np.mean(aucs))
    compared = vcc_jax.compare([findings], metric="auc/Pleural Effusion")
    assert compared["methods"][0]["metrics"]["auc/Pleural Effusion"]["value"] == pytest.approx(aucs[1])

    images = [data / "images" / f"{row['id']}.png" for row in rows]
    predicted = vcc_json(capsys, "predict", findings, *images)
    assert [one["probabilities"]["nodule"] for one in predicted] == pytest.approx(
        [float(row["p_nodule"]) for row in rows], abs=1e-6
    )
    assert vcc(capsys, "predict", findings, *images)[1].split("\n")[0].endswith("label")


def test_an_exported_model_gives_each_findings_own_probability(findings, tmp_path):
    predictor, file = vcc_jax.load(findings), tmp_path / "model.jax"
    description = vcc_jax.export(predictor, out=file)
    assert description["task"] == "multi_label" and all(description["thresholds"].values())
    pixels = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    outputs = jax.export.deserialize(bytearray(file.read_bytes())).call(pixels / np.float32(255))
    expected = [list(one.probabilities.values()) for one in predictor.predict(pixels)]
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)


def test_grades_are_ordered_as_numbers_and_scored_by_kappa(data, tmp_path):
    run = vcc_jax.train(LINEAR, data=data, out=tmp_path / "run", overrides=GRADES)
    result = vcc_jax.evaluate(run, data=data, split="all", explain=0, terms=False, out=tmp_path / "scores")
    assert result["classes"] == [str(grade) for grade in range(1, 11)]  # The cases have 1, 2 and 10.
    rows = rows_of(tmp_path / "scores" / "predictions.csv")
    truth, predicted = ([row[name] for row in rows] for name in ("label", "predicted"))
    expected = cohen_kappa_score(truth, predicted, labels=result["classes"], weights="quadratic")
    assert result["metrics"]["kappa"]["value"] == pytest.approx(expected)
    assert any("validation/kappa" in line for line in run.metrics())

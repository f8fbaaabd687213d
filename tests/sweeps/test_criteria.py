"""Any validation score can choose in a sweep."""

import numpy as np
import pytest
from support.findings import GRADES, copy_with_findings_and_grades
from support.sweeps import Trivial, states, table
from support.tiny import LINEAR

import vcc_jax
from vcc_jax import Study, UserError, Variant
from vcc_jax.runs.run import Run


def grade_error(labels, probabilities):
    return np.abs(probabilities @ np.arange(probabilities.shape[1]) - labels).mean()


ERROR = {"metrics.error": vcc_jax.metric(grade_error, higher_is_better=False)}


@pytest.mark.parametrize(
    ("methods", "metric", "message"),
    [
        ({"a": LINEAR}, "loss/sotf", "Did you mean 'loss/soft'"),
        ({"a": Variant(LINEAR, ERROR), "b": LINEAR}, "error", "Method 'b': Unknown metric 'error'"),
        (
            {
                "a": Variant(LINEAR, ERROR),
                "b": Variant(LINEAR, {"metrics.error": vcc_jax.metric(grade_error)}),
            },
            "error",
            "disagree",
        ),
    ],
)
def test_every_method_must_have_the_score(methods, metric, message):
    with pytest.raises(UserError, match=message):
        vcc_jax.list_trials(Study(methods, metric=metric))


@pytest.mark.slow
def test_an_own_metric_chooses_among_trials_of_grades_that_stop_early(tmp_path, monkeypatch):
    monkeypatch.setattr("vcc_jax.sweeps.plots.draw_plots", lambda *_: {})
    settings = GRADES | ERROR | {"train.patience": 1, "train.validate_every": 1, "train.select": "error"}
    # Without a rate or new statistics nothing improves, so that trial stops at its second validation.
    study = Study(
        {"mine": Variant(LINEAR, settings | {"train.freeze_norm": True})},
        {"train.learning_rate": [0.0, 0.05]},
        metric="error",
    )
    data = vcc_jax.open_dataset(
        copy_with_findings_and_grades(tmp_path / "data"),
        {"label_column": "grade", "ordinal": True, "image_size": 16},
    )
    out = tmp_path / "sweep"
    results = vcc_jax.sweep(study, data=data, out=out, workers=0)
    rows = table(out)
    assert states(out) == ["finished"] * 2 and Run(out / rows[0]["run"]).early_stop() == 2
    errors = [float(row["validation_error"]) for row in rows]
    assert errors[0] != errors[1] and results.chosen["mine"]["setting"] == np.argmin(errors)
    assert results.comparison["metric"] == "error"
    (chosen,) = table(out, "results.csv")
    assert float(chosen["test_error_low"]) < float(chosen["test_error"]) < float(chosen["test_error_high"])
    assert "test_kappa" in chosen and "validation_kappa" in rows[0]


@pytest.mark.slow
def test_a_worker_process_finds_the_code_of_a_config_that_was_loaded_from_a_file(tmp_path):
    study = Study({"mine": vcc_jax.get_config(LINEAR)})
    Trivial().sweep(study, data=tmp_path / "data", out=tmp_path / "out", workers=1)
    assert states(tmp_path / "out") == ["finished"]

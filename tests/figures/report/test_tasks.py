import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.folders import save
from support.untrained import LinearHead, config_of

import vcc_jax
from vcc_jax.figures.explanations import Choices, Explainer
from vcc_jax.figures.report import plots
from vcc_jax.figures.report.entries import read_sources
from vcc_jax.figures.report.mistakes import most_confident
from vcc_jax.figures.subjects import read_subject


def evaluated(folder, **data):
    """A run of two steps, on labels that have nothing to do with the images."""
    rng, rows = np.random.default_rng(0), ["image,edema,mass,grade,split"]
    for number in range(30):
        save(folder / "data" / f"{number}.png", rng.integers(0, 50 + 6 * number, (32, 32, 3), np.uint8))
        mass = ("1", "0", "0", "")[number % 4]
        rows.append(
            f"{number}.png,{number % 2},{mass},{number % 3},{('train', 'validation', 'test')[number // 10]}"
        )
    (folder / "data" / "labels.csv").write_text("\n".join(rows))
    overrides = {f"data.{key}": value for key, value in data.items()} | {
        "train.steps": 2,
        "train.batch_size": 6,
    }
    run = vcc_jax.train(config_of(LinearHead, **overrides), data=folder / "data", out=folder / "run")
    predictor = vcc_jax.load(run, network=LinearHead)
    vcc_jax.evaluate(predictor, data=folder / "data", explain=0, terms=False)
    page = vcc_jax.report(run, out=folder / "r.html").read_text()
    return predictor, read_sources([run.path])[0][0], page


def test_findings_have_a_row_and_a_curve_each(tmp_path):
    predictor, entry, page = evaluated(tmp_path, label_column="edema,mass")
    assert re.findall(r'"finding">(\w+)</td><td[^>]*>(\d+)<', page) == [("edema", "10"), ("mass", "8")]
    assert not (tmp_path / "r_plots" / "confusion.svg").exists()
    own = entry.predictions
    for column, line in enumerate(plots.class_roc(entry).axes[0].lines[1:]):
        known = ~np.isnan(own.labels[:, column])
        area = roc_auc_score(own.labels[known, column], own.probabilities[known, column])
        assert np.trapezoid(line.get_ydata(), line.get_xdata()) == pytest.approx(area)
    called = own.probabilities >= list(predictor.thresholds.values())
    errors = np.abs(own.probabilities - own.labels) * (called != own.labels)
    assert errors[most_confident(entry, 1)[0]] == np.nanmax(errors)


def test_grades_lead_with_kappa_and_the_predicted_grade_is_explained(tmp_path):
    predictor, _, page = evaluated(tmp_path, label_column="grade", ordinal=True)
    assert re.search(r"<td>(\w+)</td>", page)[1] == "kappa"
    assert (tmp_path / "r_plots" / "validation_kappa.svg").exists()
    image = tmp_path / "data" / "0.png"
    found = Explainer(predictor, "")(read_subject(image, predictor.settings.data), Choices(maps=()))
    assert found.target == predictor.predict(image)[0].label

"""What version 0.1.0 stored opens whole. The commands are those that made the files."""

import contextlib
import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from support.tiny import vcc, vcc_json

import vcc_jax
from vcc_jax.runs.run import Run

RELEASED = Path(__file__).with_name("format-1")
COMMANDS = {
    "vcc_net": "vcc_net_small model.size=pico model.head=16, data.image_size=32 train.batch_size=6",
    "dcamil": "dcamil_small model.backbone=resnet_pico model.width=16 model.attention_width=8 model.domain_width=8",
}
GAZE = {"vcc_net": [], "dcamil": ["--gaze", "data/fixations.csv"]}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def released_predictions(name):
    rows = json.loads(Path(f"{name}.json").read_text())
    return [row["image"] for row in rows], [pytest.approx(row["probabilities"], abs=1e-5) for row in rows]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_gives_the_released_probabilities(name, capsys):
    images, expected = released_predictions(name)
    rows = vcc_json(capsys, "predict", name, *images, *GAZE[name])
    assert [row["probabilities"] for row in rows] == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_trains_further_and_is_then_stored_without_patient_ids(name, capsys):
    before = Run(name).metrics()
    steps = before[-1]["step"] + 2
    preset, *overrides = COMMANDS[name].split()
    code, _, err = vcc(
        capsys, "train", preset, "--data", "data", "--out", name, *overrides, f"train.steps={steps}"
    )
    assert code == 0 and f"resuming at step {steps - 2}" in err, err
    after = Run(name).metrics()
    assert after[: len(before)] == before and after[-1]["step"] == steps

    released_ids = [row["id"] for row in rows_of(Path(name, "predictions.csv"))]
    assert vcc(capsys, "evaluate", name, "--data", "data")[0] == 0
    assert [row["id"] for row in rows_of(Path(name, "predictions.csv"))] == released_ids
    for file in filter(Path.is_file, Path(name).rglob("*")):
        assert b"patient000" not in file.read_bytes() and b"/study/" not in file.read_bytes(), file


def test_the_runs_are_compared_and_reported_with_their_released_scores(capsys):
    auc = json.loads(Path("vcc_net/evaluation.json").read_text())["metrics"]["auc"]["value"]
    code, out, err = vcc(capsys, "compare", "vcc_net", "dcamil")
    assert code == 0 and "vcc_net_small" in out and "dcamil_small" in out, err
    assert f"{auc:.3f}" in out or f"{100 * auc:.1f}" in out
    assert vcc(capsys, "report", "vcc_net", "dcamil", "--out", "runs.html")[0] == 0
    assert "dcamil_small" in Path("runs.html").read_text()


def test_the_export_gives_the_released_probabilities():
    images, expected = released_predictions("vcc_net")
    model = jax.export.deserialize(bytearray(Path("vcc_net.jax").read_bytes()))
    grey = [Image.open(path).convert("F").resize((32, 32), Image.BILINEAR) for path in images]
    canvases = np.repeat(np.stack(grey)[..., None] / 255, 3, axis=3).astype(np.float32)
    rows = model.call(canvases)["probabilities"].tolist()
    assert [dict(zip(("normal", "nodule"), row, strict=True)) for row in rows] == expected


def test_the_sweep_is_reported_and_rerun_without_repeating_a_trial(capsys):
    logs = {path: path.read_bytes() for path in Path("sweep/runs").glob("*/metrics.jsonl")}
    trials = [
        (row["trial"], row["state"], row["validation_auc"]) for row in rows_of(Path("sweep/trials.csv"))
    ]
    assert vcc(capsys, "report", "sweep", "--out", "sweep.html")[0] == 0
    assert "VCC-Net" in Path("sweep.html").read_text()

    command = [sys.executable, "-m", "vcc_jax", "sweep", "study.py", "--data", "data", "--out", "sweep"]
    rerun = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert rerun.returncode == 0 and "VCC-Net" in rerun.stdout, rerun.stderr
    assert len(logs) == 2 and {path: path.read_bytes() for path in logs} == logs
    rows = rows_of(Path("sweep/trials.csv"))
    assert [(row["trial"], row["state"], row["validation_auc"]) for row in rows] == trials


def test_the_readings_keep_their_answers_and_open_as_data():
    def answers():
        return {(row["id"], row["reader"], row["before"]) for row in rows_of(Path("readings/answers.csv"))}

    released = answers()
    with contextlib.closing(vcc_jax.Station("data", out="readings", port=0)):
        assert answers() == released and len(released) == 6
    cases = vcc_jax.open_dataset("readings", make_splits=False).cases
    assert [(case.id, case.has_gaze) for case in cases] == [(f"case000{n}", True) for n in range(3)]

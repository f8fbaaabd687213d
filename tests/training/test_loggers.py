"""Loggers get numbers and the config, and nothing that tells of the data or the machine."""

import getpass
import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from support.tiny import EXAMPLE_DATA, LINEAR

import vcc_jax
from vcc_jax.resolution.loading import load_config
from vcc_jax.training.loggers.redaction import WITHHELD, redacted_settings


class Recorder:
    def __init__(self):
        self.heard = []

    def start(self, settings):
        self.heard.append(settings)

    def log(self, step, numbers):
        self.heard.append((step, numbers["loss"]))

    def close(self):
        self.heard.append("closed")


def broken(step, numbers):
    raise ConnectionError


def train(out, loggers, steps=6):
    overrides = {"train.loggers": loggers, "train.steps": steps}
    return vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=out, overrides=overrides)


def losses(run):
    return [(line["step"], line["loss"]) for line in run.metrics()]


def test_an_object_hears_the_whole_run_though_another_logger_fails(tmp_path):
    recorder = Recorder()
    run = train(tmp_path, [broken, recorder])
    settings, *lines, last = recorder.heard
    assert (settings["train.learning_rate"], lines, last) == (0.01, losses(run), "closed")
    assert not run.events.exists()
    train(tmp_path, "tensorboard", steps=8)  # Other loggers do not make it another run.
    assert len(list(run.events.iterdir())) == 1


def test_no_path_id_or_image_is_in_the_settings():
    def term(outputs, batch, *, file, skipped, by_case, picture, mode, sizes):
        raise NotImplementedError

    cases = vcc_jax.open_dataset(EXAMPLE_DATA, {"image_size": 16}).cases
    secrets = {"file": "ward/a.npy", "skipped": [cases[0].id], "by_case": {cases[1].id: 2.0}}
    options = secrets | {"picture": np.ones((3, 3)), "mode": "mean", "sizes": (1, 2)}
    config = vcc_jax.get_config(LINEAR)
    config.loss.own = vcc_jax.term(term, **options)
    overrides = {"pretrained": "ward", "data.readers": "smith"}
    settings = redacted_settings(load_config(config, overrides | {"train.freeze": "hidden/norm"}), cases)
    withheld = {key for key, value in settings.items() if value == WITHHELD}
    assert withheld == {"pretrained", "data.readers", *(f"loss.own.{name}" for name in [*secrets, "picture"])}
    assert not any(word in json.dumps(settings) for word in ("ward", "smith", cases[0].id, cases[1].id))
    assert (settings["loss.own.mode"], settings["loss.own.sizes"]) == ("mean", [1, 2])


def test_tensorboard_leaves_pytorch_alone(tmp_path):
    (tmp_path / "torch.py").write_text("print('imported'); Tensor = None")
    program = "import vcc_jax.training.loggers.registry; print('ready'); import torch"
    found = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout.split() == ["ready", "imported"], found.stderr


@pytest.fixture(autouse=True)
def host_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "radiology-server")


def assert_private(text, folder):
    words = [socket.gethostname(), str(folder), str(EXAMPLE_DATA.parents[1]), sys.executable, "pytest"]
    assert not [word for word in [*words, f'"{getpass.getuser()}"'] if word in text]


def test_wandb_offline(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    train(tmp_path / "run", "wandb")
    wandb.teardown()
    (folder,) = (tmp_path / "wandb").glob("offline-run-*")
    assert not list((folder / "files").iterdir())  # They would be uploaded.
    (records,) = folder.glob("*.wandb")
    text = records.read_bytes().decode(errors="replace")
    assert "train.learning_rate" in text and "validation/loss/cls" in text
    assert_private(text, tmp_path)


def test_mlflow_goes_on_in_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    client = pytest.importorskip("mlflow").MlflowClient()
    train(tmp_path / "run", "mlflow")
    run = train(tmp_path / "run", "mlflow", steps=8)
    (found,) = client.search_runs([client.get_experiment_by_name("vcc-jax").experiment_id])
    assert [(one.step, one.value) for one in client.get_metric_history(found.info.run_id, "loss")] == losses(
        run
    )
    assert found.data.metrics["validation/loss.cls"] == run.metrics()[-1]["validation/loss/cls"]
    assert found.data.params["train.learning_rate"] == "0.01"
    assert_private(json.dumps([found.data.to_dictionary(), found.info.user_id]), tmp_path)

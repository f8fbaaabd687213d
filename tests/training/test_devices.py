"""VCC-Net in float64, with dropout, augmentation, gaps in the gaze and a batch of 6, on any topology."""

import json
import signal
import socket
import time

import pytest
from support.tiny import (
    LINEAR,
    PRESET,
    TINY,
    assert_same_training,
    copy_with_gaps_in_gaze,
    finish,
    start_vcc,
    words,
)

import vcc_jax
from vcc_jax.runs.run import Run
from vcc_jax.runtime import hosts
from vcc_jax.runtime.checkpoints import CheckpointDir

# At 64 px there are more candidates than neighbours, so the choice among them matters.
EXACT = TINY | {"data.image_size": 64, "precision": "float64", "train.checkpoint_every": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return copy_with_gaps_in_gaze(tmp_path_factory.mktemp("gaps") / "data")


@pytest.fixture(scope="module")
def on_one_device(data, tmp_path_factory):
    return vcc_jax.train(PRESET, data=data, out=tmp_path_factory.mktemp("one"), overrides=EXACT)


def start_two_processes(*command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        start_vcc(*command, "--hosts", address, "--processes", 2, "--process-id", rank, "--devices", 2)
        for rank in (0, 1)
    ]


def wait_for_checkpoint(run, process):
    deadline = time.monotonic() + 900
    while not any(path.name.isdecimal() for path in run.latest.glob("*")):
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)


def test_four_devices_equal_one_and_a_killed_run_resumes_on_another_count(data, on_one_device, tmp_path):
    command = ["train", PRESET, "--data", data, *words(EXACT), "--devices", 4, "--out"]
    _, err = finish(start_vcc(*command, tmp_path / "four"))
    assert "4 virtual cpu devices" in err
    assert_same_training(tmp_path / "four", on_one_device, 1e-8)

    killed = Run(tmp_path / "killed")
    process = start_vcc(*command, killed)
    wait_for_checkpoint(killed, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert CheckpointDir(killed.latest).step() < 5
    vcc_jax.train(PRESET, data=data, out=killed, overrides=EXACT)
    assert_same_training(killed, on_one_device, 1e-8)


def test_two_processes_of_two_devices_equal_one(data, tmp_path):
    settings = {"precision": "float64"}
    alone = vcc_jax.train(LINEAR, data=data, out=tmp_path / "alone", overrides=settings)
    first, second = start_two_processes(
        "train", LINEAR, "--data", data, *words(settings), "--out", tmp_path / "two"
    )
    try:
        assert "the best validation AUC" in finish(first)[0]
        assert "validation" not in finish(second)[0]
    finally:
        second.kill()
    assert_same_training(tmp_path / "two", alone, 1e-8)


def test_when_one_process_dies_the_other_exits_and_the_run_resumes_alone(data, tmp_path):
    settings, run = (
        {"precision": "float64", "train.steps": 40, "train.checkpoint_every": 5},
        Run(tmp_path / "run"),
    )
    first, second = start_two_processes("train", LINEAR, "--data", data, *words(settings), "--out", run)
    try:
        wait_for_checkpoint(run, first)
        second.kill()
        first.communicate(timeout=3 * hosts.HEARTBEAT_TIMEOUT_S)
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()
    assert first.returncode != 0 and CheckpointDir(run.latest).step() < 40
    for out in (run, tmp_path / "alone"):
        vcc_jax.train(LINEAR, data=data, out=out, overrides=settings)
    assert_same_training(run, tmp_path / "alone", 1e-8)


def test_accumulation_equals_the_whole_batch_when_batch_norm_is_frozen(data, tmp_path):
    frozen = {"precision": "float64", "train.freeze_norm": True}
    vcc_jax.train(LINEAR, data=data, out=tmp_path / "whole", overrides=frozen)
    vcc_jax.train(LINEAR, data=data, out=tmp_path / "parts", overrides=frozen | {"train.microbatch_size": 1})
    assert_same_training(tmp_path / "whole", tmp_path / "parts", 1e-10)


def test_microbatches_and_evaluation_do_not_depend_on_the_devices(data, tmp_path):
    settings = {"precision": "float64", "train.microbatch_size": 3, "loss.cls.per_example": False}
    one = vcc_jax.train(LINEAR, data=data, out=tmp_path / "one", overrides=settings)
    finish(
        start_vcc(
            "train", LINEAR, "--data", data, *words(settings), "--devices", 2, "--out", tmp_path / "two"
        )
    )
    assert_same_training(one, tmp_path / "two", 1e-10)
    out, _ = finish(
        start_vcc("evaluate", one, "--data", data, "--devices", 4, "--json", "train.batch_size=5")
    )
    found, expected = json.loads(out), vcc_jax.evaluate(one, data=data)
    assert found["confusion_matrix"] == expected["confusion_matrix"]
    assert found["metrics"]["attention_cc"] == pytest.approx(expected["metrics"]["attention_cc"])


def test_allocated_gpus_that_jax_cannot_see_are_an_error(monkeypatch, tmp_path):
    if hosts.jax.default_backend() != "cpu" or hosts.jax.config.jax_platforms:
        pytest.skip("JAX has an accelerator, or was told which platform to use")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(vcc_jax.UserError, match=r"2 GPU\(s\), but JAX sees only the CPU"):
        vcc_jax.train(LINEAR, data=tmp_path, out=tmp_path / "run")

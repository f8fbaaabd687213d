import errno
import threading

import jax
import numpy as np
import pytest
from support.tiny import EXAMPLE_DATA, LINEAR, assert_same_training

import vcc_jax
from vcc_jax.errors import TrainingError
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import CheckpointDir, RunningMeans
from vcc_jax.training import saving
from vcc_jax.training.monitor import LOSS
from vcc_jax.training.train_step import State


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(tmp_path, monkeypatch):
    stepped_on, saved, save = threading.Event(), {}, CheckpointDir.save

    def slow_save(slot, tree, notes):
        assert stepped_on.wait(120), "training waited for the disk"
        saved[slot.folder.name, notes.step] = tree
        save(slot, tree, notes)

    keys = {"train.validate_every": 100, "train.checkpoint_every": 4}
    logger = {"train.loggers": lambda step, numbers: step == 5 and stepped_on.set()}
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointDir, "save", slow_save)
        vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=tmp_path / "slow", overrides=keys | logger)
    short = vcc_jax.train(
        LINEAR, data=EXAMPLE_DATA, out=tmp_path / "short", overrides=keys | {"train.steps": 4}
    )
    expected = CheckpointDir(short.latest).restore(saved["latest", 4])
    jax.tree.map(np.testing.assert_array_equal, saved["latest", 4], expected)


def test_a_callback_reads_the_checkpoint_of_its_own_validation(tmp_path):
    steps = []

    def look(step, scores):
        steps.append((step, vcc_jax.load(tmp_path, checkpoint="latest").notes.step))

    vcc_jax.train(
        LINEAR, data=EXAMPLE_DATA, out=tmp_path, overrides={"train.validate_every": 2}, on_validation=look
    )
    assert steps == [(2, 2), (4, 4), (6, 6)]


def test_a_best_checkpoint_that_fails_stops_the_run_where_resuming_makes_it_again(tmp_path, monkeypatch):
    keys, save = {"train.validate_every": 2}, CheckpointDir.save

    def full_for_best(slot, tree, notes):
        if slot.folder.name == "best":
            raise OSError(errno.ENOSPC, "No space left on device")
        save(slot, tree, notes)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(CheckpointDir, "save", full_for_best)
        vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=tmp_path / "full", overrides=keys)
    assert CheckpointDir(Run(tmp_path / "full").latest).step() == 0
    runs = [
        vcc_jax.train(LINEAR, data=EXAMPLE_DATA, out=tmp_path / name, overrides=keys)
        for name in ("full", "whole")
    ]
    assert_same_training(*runs, 0)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_state_that_is_not_finite_is_never_saved(tmp_path, monkeypatch, on_cpu):
    monkeypatch.setattr(saving, "on_cpu", lambda: on_cpu)
    state = State({"kernel": jax.numpy.array([1.0, np.inf])}, {"mean": np.zeros(2)}, ())
    with pytest.raises(TrainingError, match="not finite at step 3"):
        saving.Saver(Run(tmp_path), LOSS).save_latest(state, 3, RunningMeans())
    assert not list(tmp_path.iterdir())

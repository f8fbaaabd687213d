"""An objective that trains nothing, for tests and benchmarks of a sweep's bookkeeping."""

import csv
import dataclasses
import errno
import math
import os
import signal
import time
from pathlib import Path

import numpy as np
from support.notes import note_checkpoint

from vcc_jax.errors import TrainingError
from vcc_jax.runs.code import code_of
from vcc_jax.runs.evaluations import EvalSpec, ScoredWeights, save_evaluation
from vcc_jax.runs.predictions import Predictions
from vcc_jax.runs.record import RunRecord, stored_form
from vcc_jax.sweeps.objective import Inputs, Training

BEST_RATE = 1e-3


@dataclasses.dataclass
class Trivial(Training):
    """The validation AUC peaks at BEST_RATE. Each call adds a line to DATA/calls.txt."""

    # By (rate, seed): an AUC, "raise", "full disk", an exception, or a signal that ends the process.
    scores: dict = dataclasses.field(default_factory=dict)
    hold_at: int | None = None  # This call of train waits until DATA/go exists.
    fingerprint: str = "same"
    weights: str = "same"
    one_class: bool = False  # In validation.
    packs: bool = False  # If so, the trials of one seed are kin.

    def trace(self, configs, data, metric):
        pass

    def prepare(self, configs, data):
        data.mkdir(exist_ok=True)
        fingerprints = {name: {"labels": self.fingerprint} for name, _ in configs}
        return Inputs(fingerprints, {name: [self.weights] for name, _ in configs})

    def start(self, devices):
        pass

    def has_spare_room(self):
        return False

    def ties(self, config, run):
        return (config.seed, config.train.learning_rate), config.seed, "step"

    def train_pack(self, orders, data, devices):
        for order in orders[:1]:
            _note(data, "pack", order.run, len(orders))
        for config, run, watch, end in orders:
            try:
                outcome = self.train(config, data, run, watch)
            except Exception as error:
                outcome = error
            end(outcome)

    def train(self, config, data, run, watch):
        _note(data, "train", run)
        if self.hold_at and len(calls(data)) == self.hold_at:
            try:
                while not (data / "go").exists():
                    time.sleep(0.05)
            except KeyboardInterrupt:
                _note(data, "save", run)
                raise
        rate = config.train.learning_rate
        auc = self.scores.get((rate, config.seed), 0.9 - 0.02 * math.log10(rate / BEST_RATE) ** 2)
        if isinstance(auc, signal.Signals):
            os.kill(os.getpid(), auc)
        if isinstance(auc, Exception):
            raise auc
        if auc == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if auc == "raise":
            raise TrainingError("loss/cls is not finite.")
        run.write_record(
            RunRecord(stored_form(config.written), ("normal", "ill"), 1, {}, code_of(config), {})
        )
        note_checkpoint(run.best, 4)
        for step in range(1, 5):
            watch({"auc": auc - 0.01 * (4 - step), "accuracy": auc, "loss": 1 - auc}, step == 4)
        return {"auc": None if self.one_class else auc, "accuracy": auc / 2, "loss": 1 - auc, "step": 4}

    def score(self, config, data, run, devices):
        _note(data, "score", run)
        assert run.best.exists()
        labels = np.arange(20) % 2
        ill = np.random.default_rng(config.seed).uniform(0, 0.7, 20) + 0.3 * labels
        ids, probabilities = [str(case) for case in range(20)], np.stack([1 - ill, ill], 1)
        predictions = Predictions(ids, ["test"] * 20, [None] * 20, labels, probabilities, ["normal", "ill"])
        result = {"metrics": {"accuracy": {"value": 0.6 + config.seed / 10}}}
        save_evaluation(run, result, predictions, EvalSpec(), ScoredWeights(4), "data")


def _note(data, what, run, number=None):
    with (data / "calls.txt").open("a") as file:
        file.write(f"{what} {run.path.name} {number or os.getpid()}\n")


def calls(data, what="train", column=1):
    """The trials' names in order or, from column 2, their processes or their packs' sizes."""
    path = Path(data, "calls.txt")
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [line[column] for line in lines if line[0] == what]


def table(out, name="trials.csv"):
    with Path(out, name).open(newline="") as file:
        return list(csv.DictReader(file))


def states(out):
    return [row["state"] for row in table(out)]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)

"""How long training waits for a checkpoint of the full VCC-Net, against the time that the whole save takes."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from vcc_jax.batches.examples import bytes_in
from vcc_jax.benchmark.workload import first_step, made_up_method
from vcc_jax.resolution.loading import load_config
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import RunningMeans
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.run_files import describe
from vcc_jax.training.monitor import LOSS
from vcc_jax.training.saving import Saver


def main() -> None:
    config, devices, rng = load_config("vcc_net"), select_devices(1), np.random.default_rng(0)
    method = made_up_method(config)
    shapes = first_step(config, method, devices).fresh_state(method.variable_shapes())
    # Zeros would compress to nothing.
    state = devices.replicate(jax.tree.map(lambda like: rng.random(like.shape, np.float32), shapes))
    waits, wholes = [], []
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder))
        run.write_record(describe(config, ("a", "b"), 1))
        saver = Saver(run, LOSS)
        for step in range(1, 4):
            start = time.perf_counter()
            saver.save_latest(state, step, RunningMeans())
            waits.append(time.perf_counter() - start)
            saver.wait()
            wholes.append(time.perf_counter() - start)
    wait, whole = statistics.median(waits), statistics.median(wholes)
    print(json.dumps({"gb": bytes_in(state) / 1e9, "wait_s": wait, "whole_s": whole, "share": wait / whole}))


if __name__ == "__main__":
    main()

"""`bench`: one config's speed and memory on this machine."""

import functools
import logging
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from vcc_jax.benchmark.workload import Workload, seconds
from vcc_jax.errors import UserError
from vcc_jax.resolution.loading import ConfigSource, get_config
from vcc_jax.runtime.devices import Devices, select_devices

log = logging.getLogger(__name__)


def _data_wait_share(workload: Workload, data: Path, steps: int) -> float:
    """The share of training time in which the next real batch was not ready."""
    from vcc_jax.batches.loading import CaseExamples, find_categories
    from vcc_jax.batches.stream import training_batches
    from vcc_jax.records.dataset import open_dataset

    config, dataset = workload.config, open_dataset(data, workload.config.data)
    examples = CaseExamples(dataset, workload.method.input, find_categories(dataset, config.input.columns))
    cases = dataset.indices("train")
    workload.method.require_gaze(
        [dataset.cases[index].id for index in cases if not dataset.cases[index].has_gaze]
    )
    layout = {"batch_size": config.train.batch_size, "seed": config.seed, "longest": examples.longest}
    with training_batches(
        examples, cases, workload.step.slots, workload.devices.shard, steps=range(steps + 1), **layout
    ) as batches:
        workload.train(next(batches)).block_until_ready()  # Other shapes of fixations would compile here.
        start, waited = time.perf_counter(), 0.0
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            workload.train(batch).block_until_ready()
    return waited / (time.perf_counter() - start)


def measure_training(
    config: ConfigDict, devices: Devices, steps: int, data: Path | None = None, profile: Path | None = None
) -> tuple[Workload, dict[str, Any]]:
    if steps < 1:
        raise UserError("--steps must be at least 1.")
    workload = Workload(config, devices)
    log.info(f"Compiling {config.name} at batch {config.train.batch_size} for {devices.describe()}.")
    first = seconds(workload.train)
    seconds(workload.train)
    step = statistics.median(seconds(workload.train) for _ in range(steps))
    result = {
        "config": config.name,
        "hardware": devices.describe(),
        "devices": len(devices.all),
        "virtual_devices": devices.are_virtual,
        "precision": config.precision,
        "batch_size": config.train.batch_size,
        "train_step_s": step,
        "images_per_second": config.train.batch_size / step,
        "compile_s": max(0.0, first - step),
        "peak_memory_gb": workload.peak_memory_gb(),
        "data_wait_share": None if data is None else _data_wait_share(workload, data, steps),
    }
    if profile is not None:
        with jax.profiler.trace(profile):
            for _ in range(2):
                seconds(workload.train)
    return workload, result | {"flops_per_second": workload.flops() / step}


def bench(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    devices: int | None = None,
    steps: int = 5,
    data: Path | None = None,
    profile: Path | None = None,
) -> dict[str, Any]:
    """Medians over `steps` warm steps. With `data`, also the wait for real batches; `profile` gets a trace."""
    config = get_config(config, overrides)
    workload, result = measure_training(config, select_devices(devices), steps, data, profile)
    log.info("Compiling the prediction.")
    for name, size in {"predict_s": config.train.batch_size, "predict_1_s": 1}.items():
        predict = functools.partial(workload.predict, size)
        predict()
        result[name] = statistics.median(seconds(predict) for _ in range(steps))
    return result

"""`bench`: one config's speed and memory on this machine."""

import functools
import logging
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import jax

from vcc_jax.benchmark.workload import Workload, seconds
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.resolution.loading import ConfigSource, load_config
from vcc_jax.runtime.devices import Devices, select_devices
from vcc_jax.training.checks import check_config
from vcc_jax.training.progress import Speedometer

if TYPE_CHECKING:
    from vcc_jax.training.preparation import Prepared

log = logging.getLogger(__name__)


class Measurement(TypedDict):
    config: str
    hardware: str
    devices: int
    virtual_devices: bool
    precision: str
    batch_size: int
    train_step_s: float
    images_per_second: float
    compile_s: float
    peak_memory_gb: float
    data_wait_share: float | None  # None without data.
    flops_per_second: float
    predict_s: NotRequired[float]  # From `bench`, for a batch.
    predict_1_s: NotRequired[float]  # From `bench`, for one example.
    efficiency: NotRequired[float]  # From `bench_scaling`.


def _median_seconds(action: Callable[[], object], times: int) -> float:
    """Of warm calls: one more comes first, and does not count."""
    seconds(action)
    return statistics.median(seconds(action) for _ in range(times))


def _queued_step_seconds(workload: Workload, steps: int) -> float:
    """As training takes them: each is queued while the one before it runs. A warm one comes first."""
    seconds(workload.train)
    return seconds(lambda: [workload.train() for _ in range(steps)]) / steps


def _data_wait_share(workload: Workload, prepared: "Prepared", steps: int) -> float:
    """The share of training time in which the next real batch was not ready."""
    with prepared.batches(workload.step, range(steps + 1), workload.pack.state(0).variables) as batches:
        previous = jax.block_until_ready(workload.train(next(batches)))  # Other shapes would compile here.
        speed = Speedometer(prepared.config.train.batch_size)
        for batch in speed.timed(batches):
            previous, _ = workload.train(batch), jax.block_until_ready(previous)
            speed.count_step()
        jax.block_until_ready(previous)
        return speed.rates()["data_wait_share"]


def measure_training(
    config: Config, devices: Devices, steps: int, data: Path | None = None, profile: Path | None = None
) -> tuple[Workload, Measurement]:
    if steps < 1:
        raise UserError("--steps must be at least 1.")
    check_config(config)
    prepared = None
    if data is not None:
        from vcc_jax.training.preparation import prepare  # It imports the data libraries.

        prepared = prepare(config, Path(data))
    workload = Workload(config, devices, prepared.method if prepared else None)
    log.info(f"Timing {config.name} at batch {config.train.batch_size} for {devices.describe()}.")
    first = seconds(workload.train)
    step = _queued_step_seconds(workload, steps)
    result = Measurement(
        config=config.name,
        hardware=devices.describe(),
        devices=len(devices.all),
        virtual_devices=devices.are_virtual,
        precision=config.precision,
        batch_size=config.train.batch_size,
        train_step_s=step,
        images_per_second=config.train.batch_size / step,
        compile_s=max(0.0, first - step),
        peak_memory_gb=workload.peak_memory_gb(),
        data_wait_share=_data_wait_share(workload, prepared, steps) if prepared else None,
        flops_per_second=workload.flops() / step,
    )
    if profile is not None:
        with jax.profiler.trace(profile):
            for _ in range(2):
                seconds(workload.train)
    return workload, result


def bench(
    config: ConfigSource,
    overrides: Mapping[str, object] | None = None,
    *,
    devices: int | None = None,
    steps: int = 5,
    data: Path | None = None,
    profile: Path | None = None,
) -> Measurement:
    """Times `steps` warm steps and predictions. With `data`, also the wait for real batches; `profile` gets a trace."""
    config = load_config(config, overrides)
    workload, result = measure_training(config, select_devices(devices), steps, data, profile)
    result["predict_s"] = _median_seconds(functools.partial(workload.predict, config.train.batch_size), steps)
    result["predict_1_s"] = _median_seconds(functools.partial(workload.predict, 1), steps)
    return result

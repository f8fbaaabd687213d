"""`bench_scaling`: how training speed grows with the number of devices."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from vcc_jax.benchmark.measure import Measurement, measure_training
from vcc_jax.configuration.schema import Config
from vcc_jax.files import write_json
from vcc_jax.resolution.loading import ConfigSource, load_config
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.hosts import is_writer


class Scaling(TypedDict):
    hardware: str
    virtual_devices: bool
    strong: list[Measurement]  # The global batch stays the same.
    weak: list[Measurement]  # Each device's batch stays the same.


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})


def _with_larger_batch(config: Config, factor: int) -> Config:
    sizes = {"train.batch_size": config.train.batch_size * factor}
    if config.train.microbatch_size:
        sizes["train.microbatch_size"] = config.train.microbatch_size * factor
    return load_config(config, sizes)


def _with_efficiency(rows: list[Measurement]) -> list[Measurement]:
    speeds = [row["images_per_second"] / row["devices"] for row in rows]
    return [{**row, "efficiency": speed / speeds[0]} for row, speed in zip(rows, speeds, strict=True)]


def bench_scaling(
    config: ConfigSource,
    overrides: Mapping[str, object] | None = None,
    *,
    devices: int | None = None,
    steps: int = 5,
    data: Path | None = None,
    profile: Path | None = None,
    out: Path | None = None,
) -> Scaling:
    """On 1, 2, 4, ... devices of each process. Writes scaling.json and scaling.png into `out`.

    A row's efficiency is its speed for each device, against the first row's.
    """
    base, everything = load_config(config, overrides), select_devices(devices)

    def measure(kind: str, count: int, config: Config) -> Measurement:
        trace = None if profile is None else Path(profile, f"{kind}-{count}")
        workload, row = measure_training(config, select_devices(count), steps, data, trace)
        row["peak_memory_gb"] = workload.step_memory_gb()  # A process's peak would be earlier rows' too.
        return row

    counts = _doublings(len(everything.local))
    strong = [measure("strong", count, base) for count in counts]
    weak = strong[:1] + [measure("weak", count, _with_larger_batch(base, count)) for count in counts[1:]]
    result = Scaling(
        hardware=everything.describe(),
        virtual_devices=everything.are_virtual,
        strong=_with_efficiency(strong),
        weak=_with_efficiency(weak),
    )
    if out is not None and is_writer():
        write_json(Path(out, "scaling.json"), result)
        _plot(result, f"{base.name} on {result['hardware']}", Path(out, "scaling.png"))
    return result


def _plot(result: Scaling, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    speed, efficiency = figure.subplots(1, 2)
    counts = [row["devices"] for row in result["weak"]]
    device_speed = result["weak"][0]["images_per_second"] / counts[0]
    speed.plot(counts, [device_speed * count for count in counts], ":", color="grey", label="ideal")
    efficiency.plot(counts, [1] * len(counts), ":", color="grey")
    kinds = {"weak: same batch a device": result["weak"], "strong: same global batch": result["strong"]}
    for label, rows in kinds.items():
        speed.plot(counts, [row["images_per_second"] for row in rows], "o-", label=label)
        efficiency.plot(counts, [row["efficiency"] for row in rows], "o-")
    devices = "virtual CPU devices, sharing the same cores" if result["virtual_devices"] else "devices"
    for axes, name in ((speed, "images per second"), (efficiency, "efficiency")):
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.set(xlabel=devices, ylabel=name, ylim=(0, None))
    speed.legend(frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=150)

"""`bench_scaling`: how training speed grows with the number of devices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vcc_jax.benchmark.measure import measure_training
from vcc_jax.files import write_json
from vcc_jax.resolution.loading import ConfigSource, get_config
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.hosts import is_writer


def _doublings(most: int) -> list[int]:
    return sorted({2**power for power in range(most.bit_length())} | {most})


def bench_scaling(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    devices: int | None = None,
    steps: int = 5,
    data: Path | None = None,
    profile: Path | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    """On 1, 2, 4, ... devices of each process. Writes scaling.json and scaling.png into `out`.

    Strong scaling keeps the global batch; weak scaling keeps each device's. Efficiency is the speed for
    each device, against the first row's.
    """
    config, everything = get_config(config, overrides), select_devices(devices)
    measured: dict[tuple[int, int], dict[str, Any]] = {}
    result: dict[str, Any] = {"hardware": everything.describe(), "virtual_devices": everything.are_virtual}
    for kind in ("strong", "weak"):
        rows = []
        for count in _doublings(len(everything.local)):
            factor = count if kind == "weak" else 1
            if (count, factor) not in measured:
                sizes = {
                    f"train.{key}": config.train[key] * factor
                    for key in ("batch_size", "microbatch_size")
                    if config.train[key]
                }
                trace = profile and Path(profile, f"{kind}-{count}")
                workload, row = measure_training(
                    get_config(config, sizes), select_devices(count), steps, data, trace
                )
                # A process's peak would be the earlier rows' too.
                measured[count, factor] = row | {"peak_memory_gb": workload.step_memory_gb()}
                del workload
            rows.append(measured[count, factor])
        base = rows[0]["images_per_second"] / rows[0]["devices"]
        result[kind] = [
            row | {"efficiency": row["images_per_second"] / row["devices"] / base} for row in rows
        ]
    if out is not None and is_writer():
        write_json(Path(out, "scaling.json"), result)
        _plot(result, f"{config.name} on {result['hardware']}", Path(out, "scaling.png"))
    return result


def _plot(result: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    speed, efficiency = figure.subplots(1, 2)
    counts = [row["devices"] for row in result["weak"]]
    ideal = [result["weak"][0]["images_per_second"] * count / counts[0] for count in counts]
    for axes, key, best in (
        (speed, "images_per_second", ideal),
        (efficiency, "efficiency", [1] * len(counts)),
    ):
        axes.plot(counts, best, ":", color="grey", label="ideal")
        for kind, label in (("weak", "weak: same batch a device"), ("strong", "strong: same global batch")):
            axes.plot(counts, [row[key] for row in result[kind]], "o-", label=label)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.set(ylabel=key.replace("_", " "), ylim=(0, None))
        axes.set_xlabel(
            "virtual CPU devices, sharing the same cores" if result["virtual_devices"] else "devices"
        )
    speed.legend(frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=150)

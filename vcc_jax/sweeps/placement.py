"""Shares this machine's GPUs or cores out among workers, without starting JAX."""

import dataclasses
import os
import shutil
import subprocess

from vcc_jax.errors import UserError

MAX_WORKERS = 1024


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one worker runs. The default is wherever this process may."""

    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    cores: tuple[int, ...] = ()


def visible_gpus() -> list[str]:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")]
    if not shutil.which("nvidia-smi"):
        return []
    found = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return found.stdout.split() if found.returncode == 0 else []


def share_out(workers: int | None, devices: int | None) -> list[Place]:
    """By default a worker for each `devices` GPUs (default: one), or one worker for the whole CPU."""
    gpus, size = visible_gpus(), devices or 1
    if 0 < len(gpus) < size:
        raise UserError(f"Each worker is to use {size} GPUs, but there are {len(gpus)}.")
    groups = [",".join(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]
    count = workers or len(groups) or 1
    if not groups:
        return [Place(cores=cores) for cores in _shares_of_cores(count)]
    # JAX takes most of a GPU's memory at once, which would leave none for a second worker.
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if count > len(groups) else {}
    return [
        Place({"CUDA_VISIBLE_DEVICES": groups[n % len(groups)]} | sharing, cores)
        for n, cores in enumerate(_shares_of_cores(count))
    ]


def _shares_of_cores(count: int) -> list[tuple[int, ...]]:
    """Workers with GPUs need theirs too, since each starts as many loading processes as it has cores."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if count == 1 or len(cores) < count:
        return [()] * count
    return [tuple(cores[n * len(cores) // count : (n + 1) * len(cores) // count]) for n in range(count)]

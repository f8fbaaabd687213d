"""What a process can learn of its hardware, and must set for it, before JAX starts and claims the accelerators."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_SETTING = "glibc.malloc.hugetlb"
# The package through which JAX reaches each kind of accelerator, and the files that the drivers make.
_ACCELERATORS = {
    "jax_plugins": ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd"),  # NVIDIA, NVIDIA under WSL, and AMD.
    "libtpu": ("/dev/accel0", "/dev/vfio/0"),
}


def will_run_on_cpu() -> bool:
    """Whether JAX will choose the CPU. Asking JAX takes seconds and claims the accelerators."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    return not any(
        importlib.util.find_spec(package) and any(Path(file).exists() for file in driver_files)
        for package, driver_files in _ACCELERATORS.items()
    )


def given_gpus() -> list[str] | None:
    """The GPUs that CUDA_VISIBLE_DEVICES names, or None if it is not set."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return [name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")]


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (given := given_gpus()) is not None or not shutil.which("nvidia-smi"):
        return given or []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    return found.stdout.split() if found.returncode == 0 else []


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment with glibc's setting for huge pages, unless the user has made it.

    On a CPU, XLA allocates a step's gigabytes of scratch memory anew at every step. Faulting them in 4 kB at a
    time costs a fifth of the step.
    """
    tunables = environment.get("GLIBC_TUNABLES", "")
    if _SETTING in tunables or platform.libc_ver()[0] != "glibc":
        return dict(environment)
    return {**environment, "GLIBC_TUNABLES": f"{tunables}:{_SETTING}=1".lstrip(":")}


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, unless it has the setting. glibc reads it only at the start."""
    if (environment := with_huge_pages(os.environ)) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

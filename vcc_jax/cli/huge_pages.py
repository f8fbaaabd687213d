"""Has the C library back large allocations with huge pages.

On a CPU, XLA allocates a step's gigabytes of scratch memory anew at every step. Faulting them in 4 kB at a
time costs a fifth of the step. glibc reads the setting only when a process starts.
"""

import importlib.util
import os
import platform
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


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment with the setting. One that the user made is kept."""
    tunables = environment.get("GLIBC_TUNABLES", "")
    if _SETTING in tunables or platform.libc_ver()[0] != "glibc":
        return dict(environment)
    return {**environment, "GLIBC_TUNABLES": f"{tunables}:{_SETTING}=1".lstrip(":")}


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, unless it already has the setting."""
    if (environment := with_huge_pages(os.environ)) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

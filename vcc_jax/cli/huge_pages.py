"""Has the C library back large allocations with huge pages.

On a CPU, XLA allocates a step's gigabytes of scratch memory anew at every step. Faulting them in 4 kB at a
time costs a fifth of the step. glibc reads the setting only when a process starts.
"""

import os
import platform
import sys
from collections.abc import Mapping

_SETTING = "glibc.malloc.hugetlb"


def with_huge_pages(environment: Mapping[str, str]) -> dict[str, str]:
    """A setting that the user made is kept."""
    tunables = environment.get("GLIBC_TUNABLES", "")
    if _SETTING in tunables or platform.libc_ver()[0] != "glibc":
        return dict(environment)
    return {**environment, "GLIBC_TUNABLES": f"{tunables}:{_SETTING}=1".lstrip(":")}


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, unless it already has the setting."""
    if (environment := with_huge_pages(os.environ)) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

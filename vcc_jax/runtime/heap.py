"""Gives the compiler's freed memory back to the system before the program that it made runs.

Compiling VCC-Net leaves over a gigabyte in glibc's heaps, where a step's one large allocation cannot use it.
"""

import ctypes
import functools
import platform

import jax


def _trim(event: str, duration_secs: float, **_: str | int) -> None:
    if event == "/jax/core/compile/backend_compile_duration" and duration_secs > 1:
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def trim_after_compiling() -> None:
    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(_trim)

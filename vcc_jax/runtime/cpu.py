"""Tuning that only a CPU needs. It rests on names inside JAX and XLA, so it is imported only on a CPU."""

import ctypes
import functools
import platform

import jax

# XLA's CPU backend drops remat's barriers, and then keeps every activation after all.
KEEP_REMAT_BARRIERS: dict[str, str | bool] = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def _trim(event: str, duration_secs: float, **_: str | int) -> None:
    if event == "/jax/core/compile/backend_compile_duration" and duration_secs > 1:
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def trim_after_compiling() -> None:
    """Gives the compiler's freed memory back to the system before the program that it made runs.

    Compiling VCC-Net leaves over a gigabyte in glibc's heaps, which a step's one large allocation cannot use.
    """
    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(_trim)

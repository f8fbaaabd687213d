"""Faults of the machine. They say nothing about a setting, so they stop the sweep and fail no trial."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from vcc_jax.errors import UserError, device_failure, machine_fault

# The system ends a process with these when memory, the disk or an allowance has run out.
SIGNALS = (signal.SIGKILL, signal.SIGBUS, signal.SIGABRT, signal.SIGXCPU, signal.SIGXFSZ, signal.SIGHUP)


class MachineFault(UserError):
    """The sweep has stopped, and goes on when it is launched again."""


def _has_lost_device(error: BaseException) -> bool:
    """Libraries word such errors in many ways, so after any error of JAX's runtime the devices are tried."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(error, jax.errors.JaxRuntimeError):
        return False
    try:
        for device in jax.local_devices():
            jax.block_until_ready(jax.device_put(1.0, device) + 1)
    except (RuntimeError, ValueError):
        return True
    return False


def fault_of(error: BaseException) -> str | None:
    """What happened, if the machine is to blame. A file that is lost or out of reach is no setting's fault."""
    if explained := machine_fault(error):
        return explained
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError):
            return f"{str(error).rstrip('.')}."
        if cause is not None and _has_lost_device(cause):
            return device_failure(cause)
    return None


def stop_for(fault: str, trial: str | None = None) -> MachineFault:
    advice = "No trial has failed because of this, and the same command resumes the sweep."
    if trial is None:
        return MachineFault(f"The sweep has stopped. {fault} {advice}")
    return MachineFault(
        f"The sweep has stopped in {trial}. {fault} {advice} "
        f"If that setting can never run here, `--give-up {trial}` goes on without it."
    )


@contextlib.contextmanager
def stopping_on_faults() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if fault := fault_of(error):
            raise stop_for(fault) from error
        raise


def was_machine_fault(message: str) -> bool:
    """Format 1 recorded such faults as failures, with only the first line of their message."""
    is_named = message.startswith(("OSError", "MemoryError", "_ArrayMemoryError"))
    was_killed = any(message.startswith(f"Its process ended with signal {number}.") for number in SIGNALS)
    return is_named or was_killed or machine_fault(RuntimeError(message)) is not None

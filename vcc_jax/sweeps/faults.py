"""Faults of the machine. They say nothing about a setting, so they stop the sweep and fail no trial."""

import contextlib
import sys
from collections.abc import Iterator

from vcc_jax.errors import ResourceError, UserError, device_failure, machine_fault


class MachineFault(UserError):
    """The sweep has stopped, and goes on when it is launched again."""


def _has_lost_device(error: BaseException) -> bool:
    """Whether a device no longer works. Libraries word that in many ways, so the devices are tried."""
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
        if isinstance(cause, OSError | ResourceError):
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

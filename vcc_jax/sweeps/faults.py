"""Faults of the machine. They say nothing about a setting, so they stop the sweep and fail no trial."""

import contextlib
import signal
from collections.abc import Iterator

from vcc_jax.errors import UserError, machine_fault

# The system ends a process with these when memory, the disk or an allowance has run out.
SIGNALS = (signal.SIGKILL, signal.SIGBUS, signal.SIGABRT, signal.SIGXCPU, signal.SIGXFSZ, signal.SIGHUP)


class MachineFault(UserError):
    """The sweep has stopped, and goes on when it is launched again."""


def fault_of(error: BaseException) -> str | None:
    """What happened, if the machine is to blame. A file that is lost or out of reach is no setting's fault."""
    if explained := machine_fault(error):
        return explained
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError):
            return f"{str(error).rstrip('.')}."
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

"""Training as an accelerator does it, on the CPU."""

import contextlib
from unittest import mock

from vcc_jax.batches.loader import Machine
from vcc_jax.ops.platform import tracing_for


@contextlib.contextmanager
def as_accelerator():
    """Within it, cases stay on the device, a call takes many steps, and packs are vmapped."""
    with tracing_for("cuda"), mock.patch.object(Machine, "of", lambda _: Machine(True, room=1e9, cores=2)):
        yield

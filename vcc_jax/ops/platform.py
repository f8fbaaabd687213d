"""Which platform the code being traced is for. Kernels tuned for one must not replace another's."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

_TARGET: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)


def on_cpu() -> bool:
    return (_TARGET.get() or jax.default_backend()) == "cpu"


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Picks the kernels of `platform`, to lower or export for hardware that is not here."""
    token = _TARGET.set(platform)
    try:
        yield
    finally:
        _TARGET.reset(token)

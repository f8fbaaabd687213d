"""Gaze-guided medical image classification in JAX."""

import importlib
from typing import Any

# Resolved on first use, so that importing the package does not import JAX.
_PUBLIC = {
    "UserError": "vcc_jax.errors",
    "convert_gaze": "vcc_jax.data.gaze_import",
    "get_config": "vcc_jax.configuration.loading",
    "list_configs": "vcc_jax.configuration.loading",
    "make_synthetic": "vcc_jax.data.synthetic.folder",
}

__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return __all__

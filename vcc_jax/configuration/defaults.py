"""The keys that every method has. docs/configuration.md explains each."""

from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict


def data_defaults() -> ConfigDict:
    return ConfigDict(
        {
            "image_size": 224,  # One number, or (height, width).
            "resize": "pad",  # Or "stretch".
            "label_column": "label",
            "positive_class": None,
            "split_seed": 0,
            "validation_share": 0.15,
            "test_share": 0.2,
            "gaze_units": "auto",  # Or "fractions", "pixels".
            "gaze_sigma": 25 / 1024,  # Of the longer side.
            "gaze_cutoff": 6.0,  # In sigmas.
        },
        type_safe=False,
    )


def term(function: str | Callable[..., Any], weight: float = 1.0, **options: Any) -> dict[str, Any]:
    """An entry of `config.loss`: a shipped term's name or your own function, and its keyword options."""
    return {"function": function, "weight": weight, "schedule": "constant", **options}


def base_config() -> ConfigDict:
    return ConfigDict({"seed": 0, "data": data_defaults()}, type_safe=False)

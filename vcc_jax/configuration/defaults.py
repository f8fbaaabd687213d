"""The keys that every method has. docs/configuration.md explains each."""

from collections.abc import Callable, Iterable
from typing import Any

from ml_collections import ConfigDict


def data_defaults() -> ConfigDict:
    return ConfigDict(
        {
            "image_size": 224,  # One number, or (height, width).
            "resize": "pad",  # Or "stretch".
            "bit_depth": None,  # Bits in use in 16-bit files; None decides it once for the data set.
            "label_column": "label",
            "classes": None,  # Their names in order; any other label is then an error.
            "merge_classes": None,  # Such as {"referable": [2, 3, 4]}.
            "drop_classes": None,  # Labels whose cases are left out.
            "positive_class": None,
            "split_seed": 0,
            "validation_share": 0.15,
            "test_share": 0.2,
            "folds": None,  # Cross-validation: cuts all but the test split into this many.
            "fold": None,  # The one that validates, from 0.
            "extra_cases": False,  # SIIM-ACR: also train on images outside the published split.
            "readers": None,  # Whose gaze to use; None pools everyone's.
            "gaze_units": "auto",  # Or "fractions", "pixels".
            "gaze_sigma": 25 / 1024,  # Of the longer side.
            "gaze_cutoff": 6.0,  # In sigmas.
        },
        type_safe=False,
    )


def term(function: str | Callable[..., Any], weight: float = 1.0, **options: Any) -> dict[str, Any]:
    """An entry of `config.loss`: a shipped term's name or your own function, and its keyword options.

    A term sees the whole batch. `per_example=True` promises that its rows do not interact, which lets each
    device compute it on its own rows.
    """
    return {"function": function, "weight": weight, "schedule": "constant", **options}


def base_config() -> ConfigDict:
    """The protocol of the chest X-ray methods, without a model."""
    return ConfigDict(
        {
            "seed": 0,
            "precision": "float32",
            "matmul_precision": "highest",
            "remat": False,
            "pretrained": "imagenet",
            "data": data_defaults(),
            "input": {
                "kind": "image",
                "mean": (0.485, 0.456, 0.406),
                "std": (0.229, 0.224, 0.225),
                "columns": (),
            },
            "augment": {
                "probability": 0.5,
                "flip": True,
                "shift": 0.0625,
                "scale": 0.1,
                "rotation": 15.0,
                "brightness": 0.2,
                "contrast": 0.2,
                "gamma": 0.2,
            },
            "model": {"network": None},
            "loss": {"cls": term("cross_entropy")},
            "train": {
                "epochs": 200,
                "steps": None,
                "batch_size": 8,
                "microbatch_size": None,
                "optimizer": "adam",
                "learning_rate": 2e-4,
                "momentum": 0.9,
                "weight_decay": 0.0,
                "clip_norm": None,
                "schedule": "constant",
                "warmup_share": 0.0,
                "decay_epochs": 50,
                "decay_factor": 0.5,
                "freeze": (),
                "freeze_norm": False,
                "gaze": "own",  # Controls: "other" is another training image's, "mean" their mean map.
                "gaze_share": 1.0,  # Of the training cases with gaze, the share that keeps it.
                "log_every": 10,
                "checkpoint_every": 200,
                "validate_every": None,
            },
            "stages": {},
        },
        type_safe=False,
    )


def stage(
    share: float, terms: str | Iterable[str], freeze: str | Iterable[str] = (), **model: Any
) -> dict[str, Any]:
    """An entry of `config.stages`: its share of the steps, its terms, frozen parts and model fields."""
    return {"share": share, "terms": _names(terms), "freeze": _names(freeze), "model": model}


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)

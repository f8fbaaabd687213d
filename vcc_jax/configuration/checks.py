"""Refuses values that would otherwise fail late, or not at all."""

import fnmatch
import math
import re
from collections.abc import Callable
from typing import Any

from vcc_jax.configuration.defaults import base_config, stage
from vcc_jax.configuration.keys import flatten
from vcc_jax.errors import UserError, suggest

MAX_IMAGE_SIDE = 4096
PRECISIONS = ("float32", "bfloat16", "float64")

Rule = tuple[str, Callable[[Any], bool]]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _whole(low: int, high: int = 2**31 - 1) -> Rule:
    return (
        f"a whole number from {low} to {high:,}",
        lambda v: _is_number(v) and isinstance(v, int) and low <= v <= high,
    )


def _optional(rule: Rule) -> Rule:
    return f"{rule[0]}, or None", lambda value: value is None or rule[1](value)


def _one_of(*names: str) -> Rule:
    return f"one of {', '.join(names)}", lambda value: value in names


def _is_size(value: Any) -> bool:
    sides = value if isinstance(value, tuple) else (value, value)
    return len(sides) == 2 and all(map(_whole(8, MAX_IMAGE_SIDE)[1], sides))


_POSITIVE: Rule = "a number above 0", lambda value: _is_number(value) and value > 0
_NOT_NEGATIVE: Rule = "a number, 0 or more", lambda value: _is_number(value) and value >= 0
_SHARE: Rule = "a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1
_BELOW_ONE: Rule = "a number from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1
_NAMES: Rule = (
    "a list of names",
    lambda value: isinstance(value, tuple) and all(isinstance(name, str) for name in value),
)

RULES: dict[str, Rule] = {
    "seed": _whole(0),
    "precision": _one_of(*PRECISIONS),
    "matmul_precision": _one_of("highest", "high", "default"),
    "data.image_size": (f"a side or (height, width), in pixels up to {MAX_IMAGE_SIDE}", _is_size),
    "augment.probability": _SHARE,
    "input.selection": _one_of("gaze", "grid"),
    "input.patches": _whole(1, 1024),
    "input.window": _whole(2, 800),
    "input.patch_size": _whole(8, MAX_IMAGE_SIDE),
    "model.*_width": _whole(1, 65536),
    "model.reversal*": _NOT_NEGATIVE,
    "model.neighbourhoods": (
        "whole numbers above 0, one for each layer",
        lambda value: isinstance(value, tuple) and bool(value) and all(map(_whole(1)[1], value)),
    ),
    "loss.*.temperature": _POSITIVE,
    "loss.*.extremes": _whole(1),
    "model.alpha": _NOT_NEGATIVE,
    "model.dropout": _BELOW_ONE,
    "model.neighbours": _whole(1, 256),
    "model.kept_patches": _whole(1, 196),
    "model.mask_probability": _SHARE,
    "model.drop_path": _BELOW_ONE,
    "model.sigma": _POSITIVE,
    "model.radius": _whole(0, 256),
    "loss.*.weight": ("a number", _is_number),
    "loss.*.per_example": ("true or false", lambda value: isinstance(value, bool)),
    "stages.*.share": _POSITIVE,
    "stages.*.terms": _NAMES,
    "stages.*.freeze": _NAMES,
    "train.freeze": _NAMES,
    "train.epochs": _POSITIVE,
    "train.steps": _optional(_whole(1)),
    "train.batch_size": _whole(1, 65536),
    "train.microbatch_size": _optional(_whole(1)),
    "train.learning_rate": _NOT_NEGATIVE,
    "train.momentum": _BELOW_ONE,
    "train.weight_decay": _NOT_NEGATIVE,
    "train.clip_norm": _optional(_POSITIVE),
    "train.warmup_share": _BELOW_ONE,
    "train.decay_epochs": _POSITIVE,
    "train.decay_factor": _SHARE,
    "train.gaze": _one_of("own", "other", "mean"),
    "train.gaze_share": _SHARE,
    "train.log_every": _whole(1),
    "train.checkpoint_every": _whole(1),
    "train.validate_every": _optional(_whole(1)),
}


def _check_keys(config: dict[str, Any]) -> None:
    """A mistyped assignment in a config file makes a new key, which nothing would read."""
    base = base_config()
    groups = {"": (config, [*base, "name", "file"])}
    groups |= {f"{name}.": (config.get(name, {}), list(base[name])) for name in ("data", "train", "augment")}
    for prefix, (group, known) in groups.items():
        if unknown := sorted(group.keys() - known):
            key = unknown[0]
            raise UserError(
                f"Unknown key '{prefix}{key}'. {suggest(prefix + key, [prefix + k for k in known])}"
            )
        if missing := sorted(set(known) - group.keys() - {"file"}):
            raise UserError(f"The config has no {prefix}{missing[0]}. Start from vcc_jax.get_config(PRESET).")


def _check_stages(config: dict[str, Any]) -> None:
    for name, entry in config["stages"].items():
        if not isinstance(entry, dict) or not stage(1, ()).keys() <= entry.keys():
            raise UserError(f"stages.{name} must be made by vcc_jax.stage(share, terms).")
        if unknown := sorted(entry.keys() - stage(1, ()).keys()):
            raise UserError(f"Unknown key 'stages.{name}.{unknown[0]}'. {suggest(unknown[0], stage(1, ()))}")
        if absent := [term for term in entry["terms"] if term not in config["loss"]]:
            raise UserError(
                f"stages.{name}.terms names {absent[0]!r}, which is no entry of loss. "
                f"{suggest(absent[0], config['loss'])}"
            )


def check(config: dict[str, Any]) -> None:
    _check_keys(config)
    for key, value in flatten(config).items():
        ruled_as = re.sub(r"^stages\.[^.]+\.model\.", "model.", key)
        for pattern, (expected, accepts) in RULES.items():
            if fnmatch.fnmatchcase(ruled_as, pattern) and not accepts(value):
                raise UserError(f"{key} must be {expected}, not {value!r}.")
    if not config["loss"]:
        raise UserError("The config has no loss term.")
    for name, entry in config["loss"].items():
        if not isinstance(entry, dict) or not {"function", "weight", "schedule"} <= entry.keys():
            raise UserError(f"loss.{name} must be made by vcc_jax.term(function, weight).")
    _check_stages(config)

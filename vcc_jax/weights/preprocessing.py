"""Holds a run to the preprocessing that its pretrained weights were trained with."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vcc_jax.errors import UserError


def check_preprocessing(file: Path, source: str, mean: Sequence[float], std: Sequence[float]) -> None:
    """Reads timm's config.json, if one lies beside the weights, as it does for every hub name."""
    path = file.with_name("config.json")
    if not path.is_file():
        return
    try:
        card = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}, which should describe {source}, is not JSON: {error}") from error
    if not isinstance(card, dict) or "pretrained_cfg" not in card:
        return
    if card.get("architecture", "").startswith("tf_"):
        raise UserError(
            f"{source} was trained with TensorFlow's padding, which these backbones do not have. "
            "Choose timm weights whose name does not start with tf_."
        )
    corrections = []
    for key, ours in {"mean": mean, "std": std}.items():
        stated = card["pretrained_cfg"].get(key)
        if stated and not np.allclose(stated, ours, atol=1e-4):
            corrections.append(f"input.{key}={','.join(map(str, stated))}")
    if corrections:
        raise UserError(
            f"{source} was trained on inputs normalised differently. Pass {' '.join(corrections)}"
        )

"""Holds a run to what the files beside its pretrained weights say of them, above all their preprocessing."""

import logging
from pathlib import Path

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.layers.backbone import Normalisation
from vcc_jax.weights.cards import MODEL_CARD, PREPROCESSOR_CARD, read_card

log = logging.getLogger(__name__)

_HEAD_WIDTH = 64  # Of every DINOv2.


def check_architecture(file: Path, source: str) -> None:
    """Refuses the differences that no tensor's name or shape shows."""
    card = read_card(file.with_name(MODEL_CARD))
    if str(card.get("architecture")).startswith("tf_"):
        raise UserError(
            f"{source} was trained with TensorFlow's padding, which these backbones do not have. "
            "Choose timm weights whose name does not start with tf_."
        )
    if card.get("model_type") != "dinov2":
        return
    heads = card.get("hidden_size", 768) // _HEAD_WIDTH
    for key, ours in {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "num_attention_heads": heads}.items():
        if card.get(key, ours) != ours:
            raise UserError(f"{source} has {key}={card[key]}, where the DINOv2 backbones have {ours}.")


def stated_normalisation(file: Path) -> Normalisation | None:
    """From timm's config.json or Hugging Face's preprocessor_config.json, if one lies beside the weights."""
    timm = read_card(file.with_name(MODEL_CARD)).get("pretrained_cfg", {})
    if timm.get("mean") and timm.get("std"):
        return timm["mean"], timm["std"]
    card = read_card(file.with_name(PREPROCESSOR_CARD))
    mean, std = card.get("image_mean"), card.get("image_std")
    if not card.get("do_normalize", True):
        mean, std = 0.0, 1.0
    if mean is None or std is None:
        return None
    # Hugging Face normalises pixels from 0 to this value; ours run from 0 to 1.
    white = 255 * card.get("rescale_factor", 1 / 255) if card.get("do_rescale", True) else 255
    return (np.broadcast_to(mean, 3) / white).tolist(), (np.broadcast_to(std, 3) / white).tolist()


def _as_overrides(normalisation: Normalisation) -> list[str]:
    return [
        f"input.{key}={','.join(f'{value:.6g}' for value in values)}"
        for key, values in zip(("mean", "std"), normalisation, strict=True)
    ]


def _corrections(theirs: Normalisation, ours: Normalisation) -> str:
    """The overrides that make ours theirs. Empty if they agree."""
    return " ".join(
        override
        for override, expected, used in zip(_as_overrides(theirs), theirs, ours, strict=True)
        if not np.allclose(expected, used, atol=1e-4)
    )


def require_normalisation(source: str, theirs: Normalisation | None, ours: Normalisation) -> None:
    """Refuses a run that normalises otherwise than its weights expect, and says so if that is unknown."""
    if theirs is None:
        log.warning(
            f"{source} does not state how its inputs were normalised. "
            f"Check that this run's {' '.join(_as_overrides(ours))} suit it."
        )
    elif corrections := _corrections(theirs, ours):
        raise UserError(f"{source} was trained on inputs normalised differently. Pass {corrections}")


def warn_of_other_normalisation(source: str, theirs: Normalisation, ours: Normalisation) -> None:
    """Where a difference can be meant: in a published recipe, or when a run's weights move to other data."""
    if corrections := _corrections(theirs, ours):
        log.warning(f"{source} was trained on inputs normalised differently. To match it, pass {corrections}")

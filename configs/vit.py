"""ViT-S/16 without gaze."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.input.mean = config.input.std = (0.5,) * 3
    config.model = {"network": "vit", "size": "s"}
    return config

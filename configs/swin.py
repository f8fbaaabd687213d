"""Swin-T without gaze; model.depths=2,2,18,2 makes it Swin-S."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "swin", "size": "t", "depths": None, "drop_path": 0.1}
    return config

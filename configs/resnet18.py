"""ResNet-18 without gaze."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "cnn", "backbone": "resnet18"}
    return config

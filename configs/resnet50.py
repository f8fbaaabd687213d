"""ResNet-50 without gaze."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config("resnet18", {"model.backbone": "resnet50"})

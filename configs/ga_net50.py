"""GA-Net on ResNet-50: the class-activation map is trained towards gaze."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config("ga_net18", {"model.backbone": "resnet50"})

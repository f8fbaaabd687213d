"""GA-Net on ResNet-18: the class-activation map is trained towards gaze."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "ga_net", "backbone": "resnet18"}
    config.loss.consistency = term("map_consistency")
    return config

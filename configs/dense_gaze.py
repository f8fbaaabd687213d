"""A frozen ResNet-18 under a map of local scores, which gaze supervises in training."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.augment.probability = 0.0  # So that the backbone's features can be cached.
    config.model = {"network": "dense_gaze", "backbone": "resnet18", "stride": 16, "width": 32}
    config.train.update(freeze=("backbone",))
    return config

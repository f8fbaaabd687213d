"""DeepGaze on ResNet-50 predicts gaze, and its map pools the features."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "deepgaze", "backbone": "resnet50", "sigma": 4.0, "radius": 12}
    config.loss.saliency = term("saliency_likelihood", 0.5)
    return config

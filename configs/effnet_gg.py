"""EffNet+GG: an EfficientNet-B0 with a gaze-guided class-activation map."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "gg_cam", "backbone": "efficientnet_b0"}
    config.loss = {"cls": term("uncertain_cross_entropy"), "gaze": term("map_sigmoid_mse")}
    return config

"""GazeMTL: a ResNet-50 that also predicts how concentrated the reader's gaze was."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "gaze_mtl", "backbone": "resnet50"}
    config.loss.task = term("gaze_diffusivity")
    return config

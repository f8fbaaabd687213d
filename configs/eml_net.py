"""EML-Net on ResNet-50 predicts gaze, and its map pools the features."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "eml_net", "backbone": "resnet50"}
    config.loss.saliency = term("saliency_kl_cc_nss", 0.5)
    return config

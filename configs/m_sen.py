"""M-SEN: a U-Net on ResNet-18 predicts gaze against a discriminator, and its map pools the features."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "m_sen", "backbone": "resnet18", "discriminator": (32, 64, 128, 256)}
    config.loss.saliency = term("saliency_bce", 0.5)
    config.loss.adversarial = term("saliency_adversarial", 0.1)
    return config

"""EG-ViT: a ViT-S/16 that trains half of the time on the most gazed-at patches."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.input.mean = config.input.std = (0.5,) * 3
    config.model = {"network": "eg_vit", "size": "s", "kept_patches": 64, "mask_probability": 0.5}
    config.loss.cls = term("smoothed_cross_entropy", smoothing=0.1)
    return config

"""VCC-Net with the numerics of its authors' code, whose alignment term is logged but trains nothing."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config(
        "vcc_net",
        {
            "data.resize": "stretch",
            "input.std": (0.224 * 255,) * 3,  # Their loader divides by 255 twice.
            "loss.align.blocks": "last",
            "loss.align.gradient": False,
            "train.learning_rate": 1e-4,
            "train.weight_decay": 1e-4,
            "train.schedule": "step",
        },
    )

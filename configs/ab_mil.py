"""AB-MIL: attention pooling over DCAMIL's bags; model.gated=True gates it."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {
        "network": "ab_mil",
        "backbone": "resnet18",
        "width": 512,
        "attention_width": 128,
        "gated": False,
    }
    config.loss = {"cls": term("cross_entropy")}
    return config

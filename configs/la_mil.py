"""LA-MIL: local self-attention among the patches of DCAMIL's bags."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {
        "network": "la_mil",
        "backbone": "resnet18",
        "width": 512,
        "heads": 8,
        "head_width": 64,
        "neighbourhoods": (4, 8),
    }
    config.loss = {"cls": term("cross_entropy")}
    return config

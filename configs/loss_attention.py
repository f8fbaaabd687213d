"""Loss-based attention over DCAMIL's bags: the other method that goes by the name LA-MIL."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {"network": "loss_attention", "backbone": "resnet18", "width": 512, "dropout": 0.5}
    config.loss = {"cls": term("cross_entropy"), "instance": term("attended_cross_entropy", 2.0)}
    return config

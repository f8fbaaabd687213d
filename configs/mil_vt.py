"""MIL-VT: a transformer over DCAMIL's bags, with a class-token head and a MIL head."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {
        "network": "mil_vt",
        "backbone": "resnet18",
        "width": 384,
        "depth": 2,
        "heads": 6,
        "mil_width": 256,
        "attention_width": 128,
        "dropout": 0.2,
    }
    config.loss = {
        "token": term("cross_entropy", 0.5, output="token_logits"),
        "mil": term("cross_entropy", 0.5, output="mil_logits"),
    }
    return config

"""CLAM: gated attention over DCAMIL's bags, with a term on the most and least attended patches."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {
        "network": "clam",
        "backbone": "resnet18",
        "width": 512,
        "attention_width": 256,
        "dropout": 0.25,
    }
    config.loss = {
        "cls": term("cross_entropy", 0.7),
        "instance": term("instance_clustering", 0.3, extremes=4, subtyping=False),
    }
    return config

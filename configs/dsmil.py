"""DSMIL: DCAMIL's bags, pooled by each patch's likeness to the most suspicious one."""

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax import term


def get_config() -> ConfigDict:
    config = vcc_jax.get_config("dcamil_dr")
    config.model = {"network": "dsmil", "backbone": "resnet18", "query_width": 128}
    config.loss = {
        "bag": term("one_against_rest", 0.5, output="bag_scores"),
        "instance": term("one_against_rest", 0.5, output="critical_scores"),
    }
    return config

"""DCAMIL for age-related macular degeneration: the 10 windows of 100 px with the most gaze."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config("dcamil_dr", {"input.window": 100})

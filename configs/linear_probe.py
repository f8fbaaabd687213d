"""The baseline of `gaze_probe`: a linear probe on the mean of the same cells, which uses no gaze."""

from ml_collections import ConfigDict

import vcc_jax


def get_config() -> ConfigDict:
    return vcc_jax.get_config("gaze_probe", {"model.focus": 0.0})

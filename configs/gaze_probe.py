"""A probe on a frozen DINOv2 that pools where it expects gaze. It is solved in seconds, and predicts without gaze."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.augment.probability = 0.0
    config.data.validation_share = 0.0  # The training cases' held-out scores stand in.
    config.model = {
        "network": "probe",
        "backbone": "dinov2_small",
        "stride": 16,
        "depths": (0.5, 0.75, 1.0),
        "focus": 1.5,
        "plain_mean": True,
    }
    config.train.update(freeze=("backbone",), steps=1, batch_size=16, calibrate=False)
    return config

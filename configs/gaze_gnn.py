"""GazeGNN: a Pyramid ViG-Ti that reads the fixations, also when it predicts."""

from ml_collections import ConfigDict

from vcc_jax import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "gaze_gnn", "size": "ti", "neighbours": 9, "head": (1024,), "dropout": 0.0}
    return config

"""A frozen DINOv2 under a map of local scores, which gaze supervises in training."""

from ml_collections import ConfigDict

from vcc_jax import base_config, term


def get_config() -> ConfigDict:
    config = base_config()
    config.augment.probability = 0.0  # So that the backbone's features can be cached.
    config.model = {
        "network": "dense_gaze",
        "backbone": "dinov2_small",
        "stride": 16,
        "width": 32,
        "start": -1.25,
    }
    config.loss.gaze = term("gazed_evidence", 2.0, target="gaze", power=3.0)
    config.train.update(
        freeze=("backbone",),
        steps=200,
        batch_size=16,
        optimizer="adamw",
        learning_rate=3e-3,
        weight_decay=0.1,
        schedule="cosine",
        validate_every=100,
    )
    return config

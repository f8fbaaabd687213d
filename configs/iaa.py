"""IAA: a ResNet-50 that learns the labels, then aligns its class-activation map with gaze."""

from ml_collections import ConfigDict

from vcc_jax import base_config, stage, term


def get_config() -> ConfigDict:
    config = base_config()
    config.model = {"network": "iaa", "backbone": "resnet50"}
    config.loss.attention = term("map_l1")
    # As a stage, so that the chosen checkpoint is always one that has seen gaze.
    config.stages = {"1_labels": stage(0.5, ("cls",)), "2_attention": stage(0.5, ("cls", "attention"))}
    return config

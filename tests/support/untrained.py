"""Runs with random weights, which cost no training step to compile."""

import numpy as np
from support.bags import TINY_BAG, random_like

import vcc_jax
from vcc_jax.layers.basic import Linear
from vcc_jax.ops.maps import pool
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import CheckpointDir, CheckpointMetadata
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.run_files import describe

CLASSES = ("normal", "nodule")


class LinearHead(vcc_jax.Model):
    """A linear head on the mean of a map that is the image itself, pooled."""

    stride: int = 4

    def setup(self):
        self.head = Linear(self.classes)

    def __call__(self, batch, context):
        features = context.tap(pool(batch.image, self.stride, "mean"))
        return {"logits": self.head(features.mean((1, 2))), "features": features}


def untrained_run(folder, config, seed=0, classes=CLASSES, params=None):
    run, method = Run(folder), Method.from_config(config, len(classes))
    variables = random_like(method.variable_shapes(), seed)
    run.write_record(describe(config, classes, 1 if len(classes) == 2 else None))
    CheckpointDir(run.best).save(
        method.cast(variables | ({"params": params} if params else {})), CheckpointMetadata(step=0)
    )
    return run


def bag_run(folder, preset="dcamil_dr", seed=0):
    return untrained_run(folder, vcc_jax.get_config(preset, TINY_BAG), seed)


def config_of(network, **overrides):
    config = vcc_jax.base_config()
    config.name, config.model = "linear", {"network": network}
    config.loss.cls = vcc_jax.term("cross_entropy")
    return vcc_jax.get_config(config, {"pretrained": "none", "data.image_size": 32} | overrides)


def linear_predictor(folder, kernel, classes=CLASSES, network=LinearHead):
    """`kernel` is (3 channels, classes). Pixels reach the head as they are, from 0 to 1."""
    config = config_of(network, **{"input.mean": (0.0,) * 3, "input.std": (1.0,) * 3})
    params = {"head": {"kernel": np.array(kernel, float), "bias": np.zeros(len(classes))}}
    return vcc_jax.load(untrained_run(folder, config, classes=classes, params=params), network=network)

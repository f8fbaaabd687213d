"""A model that compiles in a moment, for tests of the trainer rather than of a network."""

import flax.linen as nn

import vcc_jax
from vcc_jax.layers.basic import ConvNorm, Dropout, Linear


class Brightness(vcc_jax.Model):
    dropout: float = 0.2

    @nn.compact
    def __call__(self, batch, context):
        hidden = ConvNorm(4, name="hidden")(batch.image.max((1, 2)) + batch.image.mean((1, 2)), context)
        logits = Linear(self.classes, name="logits")(Dropout(self.dropout)(hidden, context))
        return {"logits": logits, "attention": Linear(1, name="map")(batch.image)[..., 0]}


def get_config():
    config = vcc_jax.base_config()
    config.model = {"network": Brightness, "dropout": 0.2}
    config.loss.soft = vcc_jax.term("gaze_mse", 0.01)
    config.pretrained, config.data.image_size = "none", 16
    config.train.update(steps=6, batch_size=6, log_every=1, checkpoint_every=2, learning_rate=0.01)
    return config

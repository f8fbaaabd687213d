"""The two uses of a saliency network: to pool its own backbone's features, or as VCC-Net's generator."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.layers.basic import Linear
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.registry import build_backbone
from vcc_jax.models.xray.base import STRIDE, ConvClassifier, checked_image
from vcc_jax.ops.elementwise import widen
from vcc_jax.ops.maps import to_density, to_peak
from vcc_jax.ops.pooling import pool


def pool_by(saliency: Float[Array, "b h w"], features: Float[Array, "b h/32 w/32 c"]) -> Float[Array, "b c"]:
    return jnp.sum(to_density(pool(saliency, STRIDE, "mean") + 1e-8)[..., None] * widen(features), (1, 2))


class SaliencyClassifier(ConvClassifier):
    """Pools F5 with the "saliency" (b h w) that `readout` gives. "attention" is that map over its maximum."""

    @nn.nowrap
    def readout(self) -> nn.Module:
        """A module named "readout", from (maps, batch, context) to outputs."""
        raise NotImplementedError

    @nn.nowrap
    def read(self, maps: list[Array], batch: Batch, context: Context) -> Outputs:
        outputs = self.readout()(maps, batch, context)
        return outputs | {"attention": to_peak(outputs["saliency"])}

    @nn.nowrap
    def classify(self, maps: list[Array], batch: Batch, context: Context) -> Outputs:
        outputs = self.read(maps, batch, context)
        return outputs | {"logits": Linear(self.classes, name="head")(pool_by(outputs["saliency"], maps[-1]))}

    @nn.compact
    def __call__(self, batch: Batch, context: Context, classify: bool = True) -> Outputs:
        if classify:
            return super().__call__(batch, context)
        maps = build_backbone(self.backbone)(checked_image(batch), context)
        return self.read(maps, batch, context)

"""ViT and Swin with a new head, without gaze."""

import flax.linen as nn

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.configuration.limits import BelowOne
from vcc_jax.layers.basic import Linear
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones import swin
from vcc_jax.models.backbones.vit import Encoded, VisionTransformer
from vcc_jax.models.base import Model
from vcc_jax.models.xray.base import checked_image
from vcc_jax.ops.elementwise import widen

_SWIN_WEIGHTS = {swin.size_named("t"): "swin_t", swin.size_named("t", (2, 2, 18, 2)): "swin_s"}


class ViT(Model):
    size: str = "s"

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Outputs:
        token, features = self.encode(batch, context)
        return {"logits": Linear(self.classes, name="head")(widen(token)), "features": features}

    @nn.nowrap
    def encode(self, batch: Batch, context: Context) -> Encoded:
        return VisionTransformer(self.size, name="backbone")(checked_image(batch), context)

    @nn.nowrap
    def pretrained_parts(self) -> dict[str, str]:
        return {"backbone": f"timm/vit_{self.size}"}


class Swin(Model):
    size: str = "t"
    depths: tuple[int, ...] | None = None  # Replaces the size's own; (2, 2, 18, 2) is Swin-S.
    drop_path: BelowOne = 0.1

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Outputs:
        size = swin.size_named(self.size, self.depths)
        backbone = swin.SwinTransformer(size, self.drop_path, name="backbone")
        *finer, last = backbone(checked_image(batch), context)
        features = context.tap(last)
        logits = Linear(self.classes, name="head")(widen(features).mean((1, 2)))
        return {"logits": logits, "features": features, "stages": finer}

    @nn.nowrap
    def pretrained_parts(self) -> dict[str, str]:
        size = swin.size_named(self.size, self.depths)
        return {"backbone": "timm/" + _SWIN_WEIGHTS.get(size, f"swin_{self.size} with depths {size.depths}")}

"""MS-DA-MIL (Hashimoto et al., CVPR 2020): a domain-adversarial network for each scale, then one head on both."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.errors import UserError
from vcc_jax.layers.bags import AttentionScores, Bag, DomainNet, masked_softmax, weighted_sum
from vcc_jax.layers.basic import Linear
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.registry import build_backbone, weights_kind
from vcc_jax.models.base import Model
from vcc_jax.models.fundus.base import encode_bag, mean_of_heads
from vcc_jax.ops.elementwise import scale_gradient

SCALES = ("window", "surround")


class Backbones(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> dict[str, Bag]:
        if batch.surround is None:
            raise UserError("MS-DA-MIL reads bags at two scales: it needs input.surround=True.")
        patches = batch.image, batch.surround.astype(batch.image.dtype)
        return {
            scale: encode_bag(build_backbone(self.kind, scale), own, batch, context)
            for scale, own in zip(SCALES, patches, strict=True)
        }


class Head(nn.Module):
    """Returns the logits, the patches' weights and the pooled features."""

    classes: int
    width: int
    attention_width: int

    @nn.compact
    def __call__(
        self, bag: Bag, context: Context
    ) -> tuple[Float[Array, "b classes"], Float[Array, "b n"], Float[Array, "b c"]]:
        h = bag.features
        for index in range(2):
            h = nn.relu(Linear(self.width, name=f"hidden{index}")(h))
        scores = AttentionScores(self.attention_width, name="attention")(h, bag, context)
        weights = masked_softmax(scores, bag.valid)
        pooled = weighted_sum(weights, h)
        return Linear(self.classes, name="logits")(pooled), weights, pooled


class MSDAMIL(Model):
    """The first stage (`joint=False`) also gives "window_domain_logits" and "surround_domain_logits"."""

    backbone: str = "resnet18"
    domains: int = 1
    width: int = 512
    attention_width: int = 128
    domain_width: int = 256
    reversal_rate: float = 0.001
    joint: bool = True

    traced: ClassVar[tuple[str, ...]] = ("reversal_rate",)

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Outputs:
        bags = Backbones(self.backbone, name="backbone")(batch, context)
        outputs = {"patch_features": jnp.concatenate([bag.features for bag in bags.values()], -1)}
        if not self.joint:
            return outputs | self.each_scale(bags, context)
        if context.all_outputs:
            first = self.each_scale(bags, context)
            outputs |= {f"{scale}_domain_logits": first[f"{scale}_domain_logits"] for scale in SCALES}
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *bags.values())
        logits, weights, pooled = self.head("joint")(both, context)
        return outputs | {
            "logits": logits,
            "head_logits": {"joint": logits},
            "patch_weights": {"attention": sum(jnp.split(weights, len(SCALES), 1))},
            "bag_features": {"attention": pooled},
        }

    @nn.nowrap
    def head(self, name: str) -> Head:
        return Head(self.classes, self.width, self.attention_width, name=f"{name}_head")

    @nn.nowrap
    def each_scale(self, bags: dict[str, Bag], context: Context) -> Outputs:
        strength = 2 * nn.sigmoid(10 * self.reversal_rate * context.progress) - 1
        logits, weights, pooled, outputs = {}, {}, {}, {}
        for scale, bag in bags.items():
            logits[scale], weights[scale], pooled[scale] = self.head(scale)(bag, context)
            # The most attended patches are spared, since what sets them apart may be the disease.
            neglect = jax.lax.stop_gradient(weights[scale].max(1, keepdims=True) - weights[scale])
            domain_net = DomainNet(self.domain_width, self.domains, name=f"{scale}_domain_net")
            outputs[f"{scale}_domain_logits"] = domain_net(
                scale_gradient(bag.features, -strength * neglect[..., None])
            )
        return outputs | mean_of_heads(logits) | {"patch_weights": weights, "bag_features": pooled}

    @nn.nowrap
    def pretrained_parts(self) -> dict[str, str]:
        return {f"backbone/{scale}": weights_kind(self.backbone) for scale in SCALES}

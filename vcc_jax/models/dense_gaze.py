"""A classifier whose only path to the answer is a map of local scores (after Saab et al., MLHC 2022)."""

import dataclasses
from functools import partial

import flax.linen as nn

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.configuration.limits import Width
from vcc_jax.layers.backbone import Tensors, feature_maps
from vcc_jax.layers.basic import Linear
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.registry import BackboneKind, build_backbone, weights_kind
from vcc_jax.models.backbones.resnet import ResNet
from vcc_jax.models.base import Model, PretrainedParts
from vcc_jax.models.xray.base import checked_image
from vcc_jax.ops.elementwise import widen


class ShortResNet(ResNet):
    """The first stages of a ResNet. It loads the whole network's weights."""

    @nn.nowrap
    def renamed(self, tensors: Tensors) -> Tensors:
        later = tuple(f"layer{stage}" for stage in range(len(self.depths) + 1, 5))
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(later)}


def _up_to_stride(kind: BackboneKind, stride: int) -> BackboneKind:
    """A ResNet loses its unread stages, which hold most of its weights and so of every checkpoint."""
    whole = weights_kind(kind)
    if type(whole) is not ResNet:
        return kind
    stages = stride.bit_length() - 2
    return partial(ShortResNet, whole.depths[:stages], whole.widths[:stages], whole.bottleneck, whole.weights)


class DenseGaze(Model):
    backbone: BackboneKind = "resnet18"
    stride: int = 16
    width: Width = 32

    @nn.compact
    def __call__(self, batch: Batch, context: Context) -> Outputs:
        kind = _up_to_stride(self.backbone, self.stride)
        image = checked_image(batch, weights_kind(kind).side_multiple)
        maps = feature_maps(build_backbone(kind), image, dataclasses.replace(context, probe=None))
        return {"logits": Linear(self.classes, name="head")(widen(maps[-1]).mean((1, 2)))}

    @nn.nowrap
    def pretrained_parts(self) -> PretrainedParts:
        return {"backbone": weights_kind(_up_to_stride(self.backbone, self.stride))}

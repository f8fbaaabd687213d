"""The convolutional backbones by name. Each maps an image to F1 to F5, at strides 2 to 32."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn

from vcc_jax.errors import choose
from vcc_jax.models.backbones.efficientnet import EfficientNet
from vcc_jax.models.backbones.resnet import ResNet
from vcc_jax.models.backbones.vgg import VGG

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "resnet18": ResNet,
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(ResNet, depths=(3, 4, 23, 3), bottleneck=True),
    "vgg16": VGG,
    "efficientnet_b0": EfficientNet,
    # Without published weights: one for the small presets, one for trying a pipeline out.
    "resnet10": partial(ResNet, depths=(1, 1, 1, 1), widths=(16, 32, 64, 128)),
    "resnet_pico": partial(ResNet, depths=(0, 0, 0, 1), widths=(8, 8, 8, 16)),
}


def build_backbone(kind: str, name: str = "backbone") -> nn.Module:
    return choose(BACKBONES, kind, "model.backbone")(name=name)


def weights_kind(kind: str) -> str:
    """What `Model.pretrained_parts` calls this backbone's weights."""
    choose(BACKBONES, kind, "model.backbone")
    return f"timm/{kind}"

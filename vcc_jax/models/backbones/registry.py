"""From `model.backbone`, a shipped backbone's name or a user's module class, to a module."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn

from vcc_jax.errors import UserError, choose
from vcc_jax.layers.backbone import Backbone
from vcc_jax.models.backbones import swin, vig, vit
from vcc_jax.models.backbones.convnext import ConvNeXt
from vcc_jax.models.backbones.densenet import DenseNet
from vcc_jax.models.backbones.efficientnet import EfficientNet
from vcc_jax.models.backbones.resnet import ResNet
from vcc_jax.models.backbones.vgg import VGG

Maker = Callable[..., nn.Module]  # A module class, or a `functools.partial` of one.
BackboneKind = str | Maker

BACKBONES: dict[str, Maker] = {
    "resnet18": partial(ResNet, weights="resnet18.tv_in1k"),
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True, weights="resnet50.a1_in1k"),
    "resnet101": partial(ResNet, depths=(3, 4, 23, 3), bottleneck=True, weights="resnet101.tv_in1k"),
    # One for the small presets, and one for trying a pipeline out.
    "resnet10": partial(ResNet, depths=(1, 1, 1, 1), widths=(16, 32, 64, 128)),
    "resnet_pico": partial(ResNet, depths=(0, 0, 0, 1), widths=(8, 8, 8, 16)),
    "vgg16": VGG,
    "efficientnet_b0": EfficientNet,
    "densenet121": DenseNet,
    "convnext_tiny": ConvNeXt,
    **{name: partial(vit.VisionTransformer, size) for name, size in vit.SIZES.items()},
    **{f"swin_{name}": partial(swin.SwinTransformer, size) for name, size in swin.SIZES.items()},
    **{f"vig_{name}": partial(vig.ViGBackbone, name) for name in vig.SIZES},
}


def _maker(kind: BackboneKind) -> Maker:
    if isinstance(kind, str):
        return choose(BACKBONES, kind, "model.backbone")
    made = kind.func if isinstance(kind, partial) else kind
    if not (isinstance(made, type) and issubclass(made, nn.Module)):
        raise UserError(
            f"model.backbone must be a name or a Linen module class, not a {type(kind).__name__}. "
            "To set a class's fields, pass functools.partial(TheClass, field=value)."
        )
    return kind


def build_backbone(kind: BackboneKind, name: str = "backbone") -> nn.Module:
    return _maker(kind)(name=name)


def weights_kind(kind: BackboneKind) -> Backbone:
    """The backbone outside any model. It says how its weights load, as `Model.pretrained_parts` needs."""
    module = _maker(kind)(parent=None)
    return (
        module if isinstance(module, Backbone) else Backbone(parent=None)
    )  # A plain module has the defaults.

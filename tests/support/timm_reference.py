"""Seeded weights and images that timm and our backbones are both given."""

import math
from pathlib import Path

import numpy as np

STORED = Path(__file__).resolve().parents[1] / "golden" / "timm.npz"
# Our name: timm's, and the image's size.
NETWORKS = {
    "resnet18": ("resnet18", (64, 96)),
    "resnet50": ("resnet50", (64, 96)),
    "resnet101": ("resnet101", (64, 96)),
    "vgg16": ("vgg16", (64, 96)),
    "efficientnet_b0": ("efficientnet_b0", (64, 96)),
    "densenet121": ("densenet121", (64, 96)),
    "convnext_tiny": ("convnext_tiny", (64, 96)),
    "dinov2_small": ("vit_small_patch14_dinov2", (56, 84)),
    "dinov2_base": ("vit_base_patch14_dinov2", (28, 42)),
    "vit": ("vit_small_patch16_224", (224, 224)),
    "swin_t": ("swin_tiny_patch4_window7_224", (224, 224)),
    # A small model for each further kind of layer.
    **{
        name: (name, (64, 96))
        for name in ("resnet10t", "seresnext26d_32x4d", "vgg11_bn", "efficientnet_b2", "convnextv2_atto")
    },
}
# The published weights that timm is also run with.
DOWNLOADED = {
    "resnet18": "resnet18.tv_in1k",
    "densenet121": "densenet121.ra_in1k",
    "convnext_tiny": "convnext_tiny.fb_in22k_ft_in1k",
    "dinov2_small": "vit_small_patch14_dinov2.lvd142m",
}


def seeded_image(size):
    return np.random.default_rng(1).standard_normal((1, *size, 3), np.float32)


def seeded_tensors(shapes):
    """No bias is 0 and no statistic is trivial, so that every tensor shows in the output."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = 2 * rng.random(shape, np.float32) - 1
        if name.endswith("weight") and len(shape) > 1:
            tensors[name] = noise * np.float32(math.sqrt(4 / math.prod(shape[1:])))
        elif name.endswith(("weight", "running_var", "gamma")):
            tensors[name] = 1 + noise / 2
        else:
            tensors[name] = np.asarray(noise if name.endswith(("table", "pos_embed")) else noise / 5)
    return tensors


def sample(values):
    """A fixed few hundred of a channels-last map's entries."""
    flat = np.asarray(values).ravel()
    return flat[np.random.default_rng(2).permutation(len(flat))[:384]]

"""The tensor names of timm's networks. Our layers are named after them: "layer1_0/bn1" is "layer1.0.bn1"."""

import math
import re

import jax
import numpy as np

from vcc_jax.weights.transfer import LEAF_NAMES, Converter, Naming, channels_last

IMAGENET_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet101": "resnet101.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "vit_s": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "swin_t": "swin_tiny_patch4_window7_224.ms_in1k",
    "swin_s": "swin_small_patch4_window7_224.ms_in1k",
}
# What a file may hold that a backbone has no use for: the classifier, counters and fixed tables.
SPARE = re.compile(
    r"(fc|head|classifier|pre_logits)\..*|.*\.(num_batches_tracked|relative_position_index|attn_mask)"
)


def _unchanged(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return tensor


def _positions(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The class token's position, then a square grid's, resized if it was learned at another image size."""
    if tensor.ndim != 3 or tensor.shape == shape or tensor.shape[-1] != shape[-1]:
        return tensor
    old, new = math.isqrt(tensor.shape[1] - 1), math.isqrt(shape[1] - 1)
    if old * old != tensor.shape[1] - 1:
        return tensor
    grid = jax.image.resize(tensor[0, 1:].reshape(old, old, -1), (new, new, shape[-1]), "bicubic")
    return np.concatenate([tensor[:, :1], np.reshape(grid, (1, new * new, -1))], 1)


def _name(path: str) -> tuple[str, Converter]:
    path = re.sub(r"^group\d/", "", path)  # timm's VGG has no groups.
    *layers, leaf = re.sub(r"_(?=\d)|(?<=\d)_", ".", path).split("/")
    if leaf in LEAF_NAMES:
        return ".".join([*layers, LEAF_NAMES[leaf]]), channels_last
    return ".".join([*layers, leaf]), _positions if leaf == "pos_embed" else _unchanged


def naming(variant: str) -> Naming:
    return _name

"""Finds a backbone's variables among a file's tensors: our "layer1_0/bn1/scale" is timm's "layer1.0.bn1.weight"."""

import math
import re
from collections.abc import Iterable

import jax
import numpy as np

from vcc_jax.layers.notices import notice_resized_table
from vcc_jax.weights.transfer import LEAF_NAMES, Converter, Naming, channels_last

# What a file may hold that a backbone has no use for: the classifier, counters, fixed tables and DINOv2's mask.
SPARE = re.compile(
    r"(fc|head|classifier|pre_logits)[./].*|.*\.(num_batches_tracked|relative_position_index|attn_mask)|mask_token"
)
_LEAF_NAMES = LEAF_NAMES | {"var": "running_var"}  # As Flax's own batch norm calls it.


def _unchanged(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return tensor


def _positions(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The class token's position, then a square grid's, resized if it was learned at another image size."""
    if tensor.ndim != 3 or tensor.shape == shape or tensor.shape[-1] != shape[-1]:
        return tensor
    old, new = math.isqrt(tensor.shape[1] - 1), math.isqrt(shape[1] - 1)
    if old * old != tensor.shape[1] - 1:
        return tensor
    notice_resized_table("the weights' file", (old, old), (new, new))
    grid = jax.image.resize(tensor[0, 1:].reshape(old, old, -1), (new, new, shape[-1]), "bicubic")
    return np.concatenate([tensor[:, :1], np.reshape(grid, (1, new * new, -1))], 1)


def _words(name: str) -> tuple[str, ...]:
    """Its words and numbers, whatever separates them."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", name))


def naming(names: Iterable[str]) -> Naming:
    """For a file with these tensors. One that is named as a variable, such as "conv/kernel", has Flax's layout."""
    in_file = {_words(name): name for name in names}

    def find(path: str) -> tuple[str, Converter]:
        *layers, leaf = re.sub(r"_(?=\d)|(?<=\d)_", ".", path).split("/")
        if leaf in _LEAF_NAMES and _words(path) not in in_file:
            name = ".".join([*layers, _LEAF_NAMES[leaf]])
            return in_file.get(_words(name), name), channels_last
        name = in_file.get(_words(path), ".".join([*layers, leaf]))
        return name, _positions if leaf == "pos_embed" else _unchanged

    return find

"""Fills a model's variables from PyTorch tensors. An incomplete load is an error."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from einops import rearrange
from flax.traverse_util import flatten_dict, unflatten_dict

from vcc_jax.errors import UserError, some
from vcc_jax.layers.notices import notice_resized_table

Converter = Callable[[np.ndarray, tuple[int, ...]], np.ndarray]
# From a variable's path within a part, such as "stem/layer0/conv/kernel", to its tensor's name and how
# to lay that out. None leaves the variable as it is.
Naming = Callable[[str], tuple[str, Converter] | None]

LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}


def channels_last(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convolutions (out, in, h, w) and linear layers (out, in); vectors stay as they are."""
    if tensor.ndim == 4:
        tensor = rearrange(tensor, "o i h w -> h w i o")
        return tensor[0, 0] if len(shape) == 2 and tensor.shape[:2] == (1, 1) else tensor
    return tensor.T


def transposed_conv(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return rearrange(tensor, "i o h w -> h w i o") if tensor.ndim == 4 else tensor


def position_table(tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(1, c, h, w), resized if it was learned at another image size."""
    if tensor.ndim != 4 or tensor.shape[1] != shape[-1]:
        return tensor
    table = rearrange(tensor[0], "c h w -> h w c")
    if table.shape == shape:
        return table
    notice_resized_table("the weights' file", table.shape[:2], shape[:2])
    return np.asarray(jax.image.resize(table, shape, "bilinear", antialias=False))


def fill(
    variables: dict[str, Any],
    part: str,
    naming: Naming,
    tensors: Mapping[str, np.ndarray],
    source: str,
    spare: re.Pattern[str] | None = None,
) -> dict[str, Any]:
    """The variables, with those below `part` ("" for all) taken from `tensors`. They may be only shapes.

    Given `spare`, a tensor that is not used must match it.
    """
    flat = flatten_dict(variables, sep="/", keep_empty_nodes=True)
    prefix = f"{part}/" if part else ""
    problems: dict[str, list[str]] = collections.defaultdict(list)
    used = set()
    for key, like in flat.items():
        _collection, _, path = key.partition("/")
        is_in_part = path and path.startswith(prefix)
        found = naming(path.removeprefix(prefix)) if is_in_part else None
        if found is None:
            continue
        name, convert = found
        used.add(name)
        if name not in tensors:
            problems["lacks"].append(name)
            continue
        flat[key] = np.asarray(convert(tensors[name], like.shape), like.dtype, order="C")
        if flat[key].shape != like.shape:
            problems["has the wrong shape for"].append(f"{name} {tensors[name].shape}")
        elif not np.isfinite(flat[key]).all():
            problems["has non-finite values in"].append(name)
    if spare and (extra := [name for name in tensors if name not in used and not spare.fullmatch(name)]):
        problems["has more layers:"] = extra
    if problems or not used:
        causes = "; it ".join(f"{cause} {some(names, 3)}" for cause, names in problems.items())
        raise UserError(f"{source} does not fit {part or 'the model'}: it {causes or 'fills nothing there'}.")
    return unflatten_dict(flat, sep="/")

"""Values measured from the VCC-Net authors' model, and the made-up weights they were measured with."""

import json
import math
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "golden"
_CLASS_LAYERS = ("classifier.pred2.7.", "generator.output_cls_head.4.")


def golden_shapes(classes=2):
    """The name and shape of every tensor, in the order of `train/grad_norms`."""
    shapes = json.loads((FOLDER / "state_dict.json").read_text())
    return {
        name: (classes, *shape[1:]) if name.startswith(_CLASS_LAYERS) else tuple(shape)
        for name, shape in shapes.items()
    }


def _made_up(name, shape):
    z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("running_var"):
        return 1 + 0.1 * np.abs(z)
    if name.endswith("weight") and len(shape) == 4:
        return z / math.sqrt(math.prod(shape[1:])) * (255 if name.endswith("stem.convs.0.weight") else 1)
    if name.endswith("weight"):
        return 0.8 + 0.1 * z
    return 0.05 * z


def golden_state_dict(classes=2):
    """Float32 tensors as a checkpoint holds them; the unused batch counters are int64 zeros."""
    return {
        name: np.zeros(shape, np.int64)
        if name.endswith("num_batches_tracked")
        else _made_up(name, shape).astype(np.float32)
        for name, shape in golden_shapes(classes).items()
    }


def golden_values():
    with np.load(FOLDER / "vcc_net_released.npz") as values:
        return dict(values)

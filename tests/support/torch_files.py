"""Writes what `torch.save` writes, without PyTorch."""

import collections
import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np


def save_pth(content, path):
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    for name in ("FloatStorage", "LongStorage"):
        setattr(torch, name, type(name, (), {"__module__": "torch"}))
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, types.SimpleNamespace):
                return None
            storages.append(value.array)
            kind = torch.FloatStorage if value.array.dtype == np.float32 else torch.LongStorage
            return "storage", kind, str(len(storages) - 1), "cuda:0", value.array.size

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            strides = tuple(stride // value.itemsize for stride in value.strides)
            storage = types.SimpleNamespace(array=value)
            return utils._rebuild_tensor_v2, (
                storage,
                0,
                value.shape,
                strides,
                False,
                collections.OrderedDict(),
            )

    data = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(data, protocol=2).dump(content)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data.getvalue())
        archive.writestr("archive/version", "3\n")
        for key, array in enumerate(storages):
            archive.writestr(f"archive/data/{key}", array.tobytes())
    return path

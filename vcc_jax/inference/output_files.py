"""Predictions and named outputs as one .npz file, with a row for each image."""

import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from vcc_jax.errors import UserError
from vcc_jax.files import write_atomically
from vcc_jax.inference.prediction import Prediction


class OutputFile:
    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        if path.suffix != ".npz" or path.is_dir():
            raise UserError(f"--save needs a file whose name ends in .npz, not {path}.")
        self._path, self._outputs = path, outputs
        self._classes: list[str] = []
        self._rows: dict[str, list[ArrayLike]] = defaultdict(list)

    def add(self, prediction: Prediction) -> None:
        self._classes = list(prediction.probabilities)
        row: dict[str, ArrayLike] = {
            "images": prediction.image,
            "labels": prediction.label,
            "probabilities": list(prediction.probabilities.values()),
        }
        for name, value in {**prediction.arrays(self._outputs), **row}.items():
            self._rows[name].append(value)

    def write(self) -> None:
        if not self._rows:  # Every image failed.
            return
        content = io.BytesIO()
        arrays = {name: np.array(rows) for name, rows in self._rows.items()}
        np.savez(content, allow_pickle=False, classes=self._classes, **arrays)
        write_atomically(self._path, content.getvalue())

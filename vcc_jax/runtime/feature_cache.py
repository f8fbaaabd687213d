"""Computes a frozen backbone's features once, and adds them to examples.

They are found by the pixels, the weights and the program that makes them, so any run that has the same shares them.
"""

import functools
import hashlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Protocol

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from tensorflow_datasets.core.features import FeaturesDict, Tensor
from tqdm import tqdm

from vcc_jax.batches.examples import Example
from vcc_jax.records.store import Row, RowKind, cached_rows
from vcc_jax.runtime.frozen_part import FrozenPart, frozen_part
from vcc_jax.runtime.method import Method, Variables

MEMORY = 2**29  # The bytes of examples that are kept between epochs, and again of features.


class Loader(Protocol):
    """From a case's place in its data set to its example. `rng` is given only in training."""

    def __call__(self, index: int, rng: np.random.Generator | None = None, /) -> Example: ...


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _remembering(read: Callable[[int], Example], first: int) -> Callable[[int], Example]:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(read(first)))
    return functools.lru_cache(maxsize=MEMORY // size)(read)


class _WithFeatures:
    """A `Loader` whose examples also hold their features, as "stored"."""

    def __init__(
        self,
        examples: Loader,
        indices: Sequence[int],
        part: FrozenPart,
        variables: Variables,
        dtype: np.dtype,
    ) -> None:
        self._examples, self._part = examples, part
        self._unshuffled = _remembering(examples, indices[0])
        flat = flatten_dict(variables)
        # Copies, since training hands its own arrays back to the device.
        self._weights = {path: np.array(flat[path]) for path in part.weights}
        self._columns = {name: f"array_{number}" for number, name in enumerate(part.shapes)}
        tensors = {
            column: Tensor(shape=part.shapes[name], dtype=dtype.type, encoding="bytes")
            for name, column in self._columns.items()
        }
        recipe = part.digest, _digest(self._weights.values())
        contents = {str(index): _digest([self._pixels(index)]) for index in indices}
        rows = cached_rows(RowKind("features", FeaturesDict(tensors)), recipe, contents, self._encode)

        def read(index: int) -> Example:
            row = rows[str(index)]
            return {"stored": {name: row[column] for name, column in self._columns.items()}}

        self._features = _remembering(read, indices[0])

    def _pixels(self, index: int) -> np.ndarray:
        example = self._unshuffled(index)
        return example["pixels"] if self._part.field == "pixels" else example["image"]

    def _encode(self, names: Sequence[str]) -> Generator[Row, None, None]:
        size, weights = self._part.rows, jax.device_put(self._weights)
        with tqdm(
            desc="Computing features", total=len(names), disable=None, leave=False, delay=1
        ) as progress:
            for start in range(0, len(names), size):
                indices = [int(name) for name in names[start : start + size]]
                pixels = np.stack([self._pixels(index) for index in np.resize(indices, size).tolist()])
                arrays = jax.device_get(self._part.encode(weights, pixels))
                for row in range(len(indices)):
                    yield {column: arrays[name][row] for name, column in self._columns.items()}
                progress.update(len(indices))

    def __call__(self, index: int, rng: np.random.Generator | None = None, /) -> Example:
        example, features = self._unshuffled(int(index)), self._features(int(index))
        if rng is None or "windows" not in example:
            return example | features
        # Training shuffles a bag's patches, and their features follow them.
        shuffled = self._examples(index, rng)
        order = (shuffled["windows"][:, None] == example["windows"]).all(-1).argmax(1)
        return shuffled | jax.tree.map(lambda patches: patches[order], features)


def with_features(
    examples: Loader,
    indices: Iterable[int],
    method: Method,
    variables: Variables,
    freeze: Sequence[str],
    *,
    training: bool = False,
) -> Loader:
    """The examples of `indices` with what the frozen parts make of them, if that can be cached.

    The model then ignores their pixels for those parts, so nothing may change the pixels afterwards.
    """
    if not freeze:
        return examples
    part = frozen_part(method, tuple(freeze))
    if not part.shapes or (training and not part.holds_in_training):
        return examples
    return _WithFeatures(examples, [int(index) for index in indices], part, variables, method.wide_dtype)

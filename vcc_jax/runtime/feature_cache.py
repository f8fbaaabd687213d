"""Computes a frozen backbone's features once, and adds them to examples.

They are found by the pixels, the weights and the program that makes them, so any run that has the same shares them.
"""

import functools
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.core import Jaxpr, Var
from jaxtyping import Array
from tensorflow_datasets.core.features import FeaturesDict, Tensor
from tqdm import tqdm

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import DeviceExamples, Example, Loader, blank_summary
from vcc_jax.layers.context import Context, is_below
from vcc_jax.records.store import Row, RowKind, cached_rows
from vcc_jax.runtime.dataflow import downstream, upstream, variables_among
from vcc_jax.runtime.devices import Tree
from vcc_jax.runtime.method import Method, Variables

Path = tuple[str, ...]  # Of a variable, starting with its collection.
Weights = dict[Path, Array]

_IMAGES_AT_ONCE, _BAGS_AT_ONCE = 8, 2
# Figures and a few terms read these. They are large, and whatever reads them computes them itself.
_SIDE_OUTPUTS = ("stages", "graphs")
_PREDICTING = Context(all_outputs=True)


def _copies(program: Jaxpr, sources: set[Var]) -> set[Var]:
    copying = (equation for equation in program.eqns if equation.primitive.name == "copy")
    return {equation.outvars[0] for equation in copying if variables_among(equation.invars) & sources}


def _zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)


class FrozenPart:
    """The part of a model that gives the same arrays for an image at every step. `shapes` is empty if none does."""

    def __init__(self, method: Method, freeze: tuple[str, ...]) -> None:
        self._method, self._freeze = method, freeze
        self.field = "pixels" if method.reads_bags else "image"  # Of an example.
        self.rows = _BAGS_AT_ONCE if method.reads_bags else _IMAGES_AT_ONCE
        summary = method.cast(blank_summary(method.canvas, method.model.classes))
        blanks = flatten_dict(method.variable_shapes()), method.blank_examples(self.rows), summary
        with method.numerics():
            self._inputs = jax.eval_shape(lambda inputs: inputs, blanks)
            self.shapes, self.weights = self._analyse()

    def _run(
        self,
        weights: Weights,
        examples: DeviceExamples,
        summary: DatasetStats,
        context: Context = _PREDICTING,
    ) -> tuple[dict[str, Array], list[Array]]:
        """The arrays that are marked once, and the model's outputs."""
        variables: Variables = {"batch_stats": {}} | unflatten_dict(weights)
        batch = self._method.batch(examples, summary)
        with self._method.reusing({}) as marked:
            outputs, _ = self._method.run_in_training(variables, batch, context)
        main = jax.tree.leaves({name: own for name, own in outputs.items() if name not in _SIDE_OUTPUTS})
        once = {name: arrays[0] for name, arrays in marked.items() if len(arrays) == 1}
        return once, [leaf for leaf in main if isinstance(leaf, Array)]

    def _analyse(self) -> tuple[dict[str, tuple[int, ...]], list[Path]]:
        """One example's shape of each array that is worth caching, and the weights behind them."""
        traced, results = jax.make_jaxpr(self._run, return_shape=True)(*self._inputs)
        program = traced.jaxpr
        weights, examples, _ = jax.tree.unflatten(jax.tree.structure(self._inputs), program.invars)
        marks, outputs = jax.tree.unflatten(jax.tree.structure(results), program.outvars)

        frozen = {value for path, value in weights.items() if is_below(path[1:], self._freeze)}
        changing = downstream(program, set(program.invars) - frozen - {examples[self.field]})
        steady = (downstream(program, [examples[self.field]]) & downstream(program, frozen)) - changing
        likes = results[0]
        usable = {
            name: value
            for name, value in marks.items()
            if isinstance(value, Var) and value in steady
            if likes[name].shape[:1] == (self.rows,) and jnp.issubdtype(likes[name].dtype, jnp.floating)
        }
        needed = upstream(program, outputs, given=set(usable.values()))
        # Layers that train may need a frozen stage's result too. Then it is computed anyway.
        anyway = _copies(program, needed)
        kept = {name: value for name, value in usable.items() if value in needed and value not in anyway}
        behind = upstream(program, kept.values())
        shapes = {name: likes[name].shape[1:] for name in kept}
        return shapes, [path for path, value in weights.items() if value in behind]

    def _lower(self, context: Context) -> jax.stages.Lowered:
        def encode(weights: Weights, pixels: Array) -> dict[str, Array | None]:
            others, examples, summary = _zeros(self._inputs)
            marked, _ = self._run(others | weights, examples | {self.field: pixels}, summary, context)
            found = {name: marked.get(name) for name in self.shapes}
            return jax.tree.map(lambda array: array.astype(self._method.wide_dtype), found)

        weights, examples, _ = self._inputs
        with self._method.numerics():
            return jax.jit(encode).lower({path: weights[path] for path in self.weights}, examples[self.field])

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self._lower(_PREDICTING)

    @functools.cached_property
    def digest(self) -> str:
        """Of the program, and so of the architecture, the preprocessing and the precision."""
        return hashlib.sha256(self._lowered.as_text().encode()).hexdigest()

    @functools.cached_property
    def holds_in_training(self) -> bool:
        """False if the part runs differently in training, as it does with dropout."""
        keys = jax.random.split(jax.random.key(0), self.rows)
        context = Context(train=True, frozen=self._freeze, keys=keys, step_key=keys[0])
        return self._lower(context).as_text() == self._lowered.as_text()

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        return self._lowered.compile()

    def encode(self, weights: Mapping[Path, object], pixels: object) -> dict[str, Array]:
        """The arrays for `rows` examples."""
        with self._method.numerics():
            return self._compiled(weights, pixels)


frozen_part = functools.lru_cache(maxsize=8)(FrozenPart)


MEMORY = 2**29  # The bytes of examples that are kept between epochs, and again of features.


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
        self._examples, self._part = _remembering(examples, indices[0]), part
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
        example = self._examples(index)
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

    def __call__(self, index: int) -> Example:
        return self._examples(int(index)) | self._features(int(index))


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

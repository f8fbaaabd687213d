"""Finds, by tracing a model, which of its marked arrays depend on nothing but pixels and frozen weights."""

import functools
import hashlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.extend.core import Jaxpr, Var
from jaxtyping import Array

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.examples import DeviceExamples, blank_summary
from vcc_jax.layers.context import Context, is_below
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
        self, weights: Weights, examples: DeviceExamples, summary: Summary, context: Context = _PREDICTING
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

"""A config's model, input kind and precision: what training, prediction and export share."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from vcc_jax.batches.batch import Batch, Outputs, Summary
from vcc_jax.batches.examples import blank_record, blank_summary, stack, unlabelled
from vcc_jax.batches.inputs import Arrays, Input, build_input
from vcc_jax.errors import UserError
from vcc_jax.layers.context import Context
from vcc_jax.models.base import Model
from vcc_jax.models.registry import build_model
from vcc_jax.ops.elementwise import widen

Variables = dict[str, Any]  # "params" and "batch_stats".


@dataclasses.dataclass(frozen=True)
class Method:
    """Hashable: equal methods share their compilations."""

    model: Model
    input: Input
    canvas: tuple[int, int]
    precision: str
    matmul_precision: str

    @classmethod
    def from_config(cls, config: ConfigDict, classes: int, domains: int = 1) -> "Method":
        size = config.data.image_size
        return cls(
            build_model(config.model.to_dict(), classes, domains),
            build_input(config),
            (size, size) if isinstance(size, int) else tuple(size),
            config.precision,
            config.matmul_precision,
        )

    @property
    def wide_dtype(self) -> np.dtype:
        """Of parameters, statistics, distances and losses."""
        return np.dtype(np.float64 if self.precision == "float64" else np.float32)

    @contextlib.contextmanager
    def numerics(self) -> Iterator[None]:
        """Wraps every computation, and leaves JAX's global settings alone."""
        with jax.enable_x64(self.precision == "float64"), jax.default_matmul_precision(self.matmul_precision):
            yield

    def cast(self, tree: Any) -> Any:
        """Host arrays, with every float in the dtype of the parameters."""

        def cast_one(value: Any) -> np.ndarray:
            array = np.asarray(value)
            return array.astype(self.wide_dtype, copy=False) if array.dtype.kind == "f" else array

        return jax.tree.map(cast_one, tree)

    def with_model(self, **fields: Any) -> "Method":
        return dataclasses.replace(self, model=self.model.clone(**fields))

    def split_traced(self) -> tuple["Method", dict[str, float]]:
        """The method without its model's traced numbers, and those numbers."""
        numbers = {name: float(getattr(self.model, name)) for name in self.model.traced}
        return self.with_model(**dict.fromkeys(numbers)), numbers

    def needs_gaze(self) -> bool:
        return self.model.needs_gaze() or self.input.needs_gaze()

    def require_gaze(self, without: Sequence[str]) -> None:
        """Refuses the named cases, which have no gaze, if this method cannot do without it."""
        if without and self.needs_gaze():
            names = ", ".join(without[:10]) + (
                f" and {len(without) - 10:,} more" if len(without) > 10 else ""
            )
            advice = self.input.gaze_advice or "choose a method that needs gaze only in training"
            raise UserError(
                f"This method needs gaze, but there is none, or none on the image, for {names}. "
                f"Give their gaze (fixations.csv, or --gaze FILE), leave them out, or {advice}."
            )

    def batch(self, examples: Arrays, summary: Summary | None, keys: PRNGKeyArray | None = None) -> Batch:
        """Normalises stacked examples and, given keys, augments them."""
        fields = self.input.fields(examples, keys, self.wide_dtype)
        fields["image"] = fields["image"].astype(self.precision)
        common = {name: examples[name] for name in ("label", "valid", "has_gaze", "domain")}
        columns = {name: values.astype(self.wide_dtype) for name, values in examples["columns"].items()}
        return Batch(**common | fields, columns=columns, summary=summary)

    def blank_examples(self, count: int) -> Arrays:
        """Stacked examples of the right shapes, for tracing and benchmarks."""
        example = self.input.example(blank_record(self.canvas), None) | unlabelled(self.input.columns)
        return stack([example] * count) | {"valid": np.ones(count, bool)}

    def _init(self, key: PRNGKeyArray) -> Variables:
        summary = blank_summary(self.canvas, self.model.classes)
        batch = self.batch(
            jax.tree.map(jnp.asarray, self.blank_examples(2)), jax.tree.map(jnp.asarray, self.cast(summary))
        )
        variables = self.model.init(key, batch, Context(all_outputs=True))
        return {"params": variables["params"], "batch_stats": variables.get("batch_stats", {})}

    def initial_variables(self, seed: int) -> Variables:
        """Random weights, on the host. The model is only traced: our own layers draw theirs meanwhile."""
        drawn: dict[tuple[str, ...], Any] = {}

        def the_rest() -> dict[tuple[str, ...], Any]:
            flat = flatten_dict(self._init(key))
            drawn.update(
                {path: value for path, value in flat.items() if not isinstance(value, jax.core.Tracer)}
            )
            return {path: value for path, value in flat.items() if path not in drawn}

        with self.numerics():
            key = jax.random.key(seed)
            rest = jax.jit(the_rest)()
        return self.cast({"batch_stats": {}} | unflatten_dict(dict(sorted((drawn | rest).items()))))

    def variable_shapes(self) -> Variables:
        with self.numerics():
            shapes = jax.eval_shape(self._init, jax.random.key(0))
        return jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, self.wide_dtype), shapes)

    def predict(
        self, variables: Variables, examples: Arrays, summary: Summary | None, context: Context | None = None
    ) -> Outputs:
        """The model's outputs in prediction mode, with "probabilities" and "log_probabilities"."""
        outputs = self.model.apply(variables, self.batch(examples, summary), context or Context())
        assert isinstance(outputs, dict), "a model returns a dict of named outputs"
        logs = log_probabilities_of(outputs)
        return {**outputs, "probabilities": jnp.exp(logs), "log_probabilities": logs}


def log_probabilities_of(outputs: Outputs) -> Float[Array, "b classes"]:
    """Unlike `log_softmax`, it does not round a confident class's value to 0."""
    if "probabilities" in outputs:
        return jnp.log(widen(outputs["probabilities"]))
    logits = widen(outputs["logits"])
    shifted = logits - logits.max(-1, keepdims=True)
    is_top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    return shifted - jnp.log1p(jnp.sum(jnp.exp(shifted), -1, keepdims=True, where=~is_top))

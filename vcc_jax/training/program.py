"""What one training step computes, for every method. All of it runs under jit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from vcc_jax.batches.batch import Batch, Outputs, Summary
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.errors import UserError, suggest
from vcc_jax.layers.context import Context, is_below
from vcc_jax.losses.registry import BoundTerm
from vcc_jax.losses.term import Term
from vcc_jax.ops.elementwise import safe_divide
from vcc_jax.ops.platform import materialise
from vcc_jax.runtime.devices import AXIS, Devices, Tree
from vcc_jax.runtime.method import Collection, Method, Variables
from vcc_jax.training.optimizers import build_optimizer
from vcc_jax.training.plan import Numbers
from vcc_jax.training.whole_batch import Shapes, gather, gather_outputs, shapes_of

Params = dict[str, Array]  # By path, such as "classifier/stem/layer0/conv/kernel".
Metrics = dict[str, Float[Array, ""]]  # By their names in the log.
_RunModel = Callable[[DeviceExamples], tuple[Outputs, Batch, Collection]]

# Each use of random numbers has a stream of its own.
_AUGMENTATION, _DROPOUT, _WHOLE_STEP = 1, 2, 3
_SMALL_ARRAY = 2**14  # Entries.


class State(NamedTuple):
    """What a step changes. Checkpoints name their arrays by these fields."""

    params: Collection
    batch_stats: Collection
    optimizer: optax.OptState

    @property
    def variables(self) -> Variables:
        return {"params": self.params, "batch_stats": self.batch_stats}


class Extras(NamedTuple):
    """A step's arguments besides its state and batch. New values need no new compilation."""

    numbers: Numbers
    model: dict[str, float]  # The model's traced fields.
    seed: np.uint32
    step: np.uint32
    summary: Summary


def split_params(params: Collection, freeze: tuple[str, ...]) -> tuple[Params, Params]:
    """The trained and the frozen."""
    flat = flatten_dict(params, sep="/")
    frozen = {path: value for path, value in flat.items() if is_below([path], freeze)}
    for part in freeze:
        if not any(is_below([path], [part]) for path in frozen):
            parts = {"/".join(path.split("/")[:depth]) for path in flat for depth in (1, 2)}
            raise UserError(f"The model has no part {part!r} to freeze. {suggest(part, parts)}")
    if len(frozen) == len(flat):
        raise UserError(f"Freezing {', '.join(freeze)} (train.freeze) leaves nothing to train.")
    return {path: value for path, value in flat.items() if path not in frozen}, frozen


def _norm(arrays: Params) -> Float[Array, ""]:
    """Small arrays are joined first, since each distinct shape would be another kernel to compile."""
    small = [array.ravel() for array in arrays.values() if array.size < _SMALL_ARRAY]
    large = [array.ravel() for array in arrays.values() if array.size >= _SMALL_ARRAY]
    joined = jnp.concatenate([jnp.zeros(0, jnp.float32), *small])
    squares = [jnp.sum(part * part) for part in [*large, joined]]
    return jnp.sqrt(jnp.stack(squares).sum())


def _on_gradient(callback: Callable[[], None]) -> Callable[[Array], Array]:
    """The identity. While a gradient is traced, it calls back only if its input depends on a parameter."""
    identity = jax.custom_jvp(lambda value: value)

    @identity.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        callback()
        return primals[0], tangents[0]

    return identity


@dataclasses.dataclass(frozen=True)
class Program:
    """All that shapes the compiled step. The numbers that sweeps vary are its arguments instead."""

    method: Method
    terms: tuple[BoundTerm, ...] = dataclasses.field(compare=False)
    # It stands for the terms, which may be unhashable, and notices a list that was changed in place.
    code: tuple[int | str, ...]
    optimizer: str
    freeze: tuple[str, ...]
    freeze_norm: bool
    remat: bool
    devices: Devices
    microbatch_size: int
    # Filled while tracing: the terms whose gradient reaches a trained parameter.
    reached: set[str] = dataclasses.field(default_factory=set, compare=False)

    def _run_model(
        self, params: Params, statistics: Collection, examples: DeviceExamples, extras: Extras
    ) -> tuple[Outputs, Batch, Collection]:
        root = jax.random.key(extras.seed)

        def keys(purpose: int) -> PRNGKeyArray:
            for_each_example = jax.vmap(jax.random.fold_in, (None, 0))
            return for_each_example(jax.random.fold_in(root, purpose), examples["position"])

        is_padded = self.microbatch_size % len(self.devices.all) > 0
        batch = self.method.batch(examples, extras.summary, keys(_AUGMENTATION))
        context = Context(
            train=True,
            valid=batch.valid if is_padded else None,
            keys=keys(_DROPOUT),
            step_key=jax.random.fold_in(jax.random.fold_in(root, _WHOLE_STEP), extras.step),
            progress=extras.numbers.progress,
            axes=(AXIS,) if len(self.devices.all) > 1 else (),
            frozen=self.freeze,
            frozen_norm=self.freeze_norm,
            lone_example=self.microbatch_size == 1,
            remat=self.remat,
        )
        variables: Variables = {"params": unflatten_dict(params, sep="/"), "batch_stats": statistics}
        method = self.method.with_model(**extras.model)
        outputs, statistics = method.run_in_training(variables, batch, context)
        return outputs, batch, statistics

    def _whole(
        self, run_model: _RunModel, examples: DeviceExamples, outputs: Outputs, batch: Batch
    ) -> tuple[Outputs, Batch]:
        """The outputs and batch as one device would have them. The compiler drops what no term reads."""
        shapes: list[tuple[dict[str, Shapes], Shapes]] = []

        def note_shapes(examples: DeviceExamples) -> None:
            outputs, batch, _ = run_model(examples)
            shapes.append(({name: shapes_of(output) for name, output in outputs.items()}, shapes_of(batch)))

        one_more = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype), examples)
        jax.eval_shape(note_shapes, one_more)
        (of_outputs, of_batch), size = shapes[0], self.microbatch_size
        return gather_outputs(outputs, of_outputs, size), gather(batch, of_batch, size)

    def forward(
        self, params: Params, statistics: Collection, examples: DeviceExamples, extras: Extras
    ) -> tuple[dict[str, Term], Collection]:
        """This device's share of one microbatch's terms and monitored values, and the new running statistics."""
        run_model = functools.partial(self._run_model, params, statistics, extras=extras)
        outputs, batch, new_statistics = run_model(examples)
        devices = len(self.devices.all)
        local = [term for term in self.terms if term.per_example or devices == 1]
        values = {f"loss/{term.name}": term(outputs, batch) for term in local}
        if len(local) < len(self.terms):
            whole = self._whole(run_model, examples, outputs, batch)
            # Every device computes the same term, and the devices' shares are added up.
            values |= {
                f"loss/{term.name}": Term(*(part / devices for part in term(*whole)))
                for term in self.terms
                if not term.per_example
            }
        for name, value in outputs.get("monitor", {}).items():
            values[name] = Term.mean_of(value, batch.valid)
        return jax.tree.map(lambda x: jnp.asarray(x, self.method.wide_dtype), values), new_statistics

    def _sum(self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, AXIS) if len(self.devices.all) > 1 else tree

    def gradients(
        self, state: State, microbatches: DeviceExamples, extras: Extras
    ) -> tuple[Params, Collection, Metrics]:
        """The loss's gradient over all devices and microbatches, new running statistics, and each term."""
        trained, frozen = split_params(state.params, self.freeze)

        def counts_in(values: dict[str, Term]) -> Metrics:
            return {name: jax.lax.stop_gradient(term.count) for name, term in values.items()}

        def share_of_loss(
            trained: Params, statistics: Collection, examples: DeviceExamples, counts: Metrics | None
        ) -> tuple[Float[Array, ""], tuple[Collection, Metrics]]:
            values, statistics = self.forward(trained | frozen, statistics, examples, extras)
            counts = counts or self._sum(counts_in(values))
            shares = {name: safe_divide(term.total, counts[name]) for name, term in values.items()}
            weighted = (
                weight * _on_gradient(functools.partial(self.reached.add, name))(shares[f"loss/{name}"])
                for name, weight in extras.numbers.weights.items()
            )
            loss = sum(weighted, jnp.zeros((), self.method.wide_dtype))
            return loss, (statistics, shares | {"loss": loss})

        differentiate = functools.partial(jax.grad(share_of_loss, has_aux=True), trained)
        if len(microbatches["valid"]) == 1:
            examples = jax.tree.map(lambda x: x[0], microbatches)
            gradients, (statistics, shares) = differentiate(state.batch_stats, examples, None)
            return self._sum(gradients), statistics, self._sum(shares)

        # Each term is divided by its count over the whole batch, so counts come first. The compiler
        # drops whatever part of this forward pass they do not depend on.
        def count(examples: DeviceExamples) -> Metrics:
            values, _ = self.forward(trained | frozen, state.batch_stats, examples, extras)
            return counts_in(values)

        counted = jax.lax.map(count, microbatches)
        counts = self._sum(jax.tree.map(jnp.sum, counted))

        def accumulate(
            carry: tuple[Params, Collection], examples: DeviceExamples
        ) -> tuple[tuple[Params, Collection], Metrics]:
            total, statistics = carry
            gradients, (statistics, shares) = differentiate(statistics, examples, counts)
            return (jax.tree.map(jnp.add, total, gradients), statistics), shares

        start = (jax.tree.map(jnp.zeros_like, trained), state.batch_stats)
        (gradients, statistics), shares = jax.lax.scan(accumulate, start, microbatches)
        return self._sum(gradients), statistics, self._sum(jax.tree.map(jnp.sum, shares))

    def train_step(self, state: State, microbatches: DeviceExamples, extras: Extras) -> tuple[State, Metrics]:
        gradients, statistics, metrics = self.gradients(state, microbatches, extras)
        trained, frozen = split_params(state.params, self.freeze)
        gradients = jax.tree.map(materialise, gradients)
        norm = _norm(gradients)
        # Waiting for the norm also tells XLA that nothing still reads a parameter, so it updates them in place.
        numbers = extras.numbers.optimizer
        rate = jnp.where(jnp.isfinite(norm), numbers.learning_rate, 0)
        optimizer = build_optimizer(self.optimizer, numbers._replace(learning_rate=rate))
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, trained)
        params = unflatten_dict(optax.apply_updates(trained, updates) | frozen, sep="/")
        return State(params, statistics, optimizer_state), metrics | {"gradient_norm": norm}

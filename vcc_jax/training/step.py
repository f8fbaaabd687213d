"""The compiled training step, for every method."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from vcc_jax.batches.batch import Batch, Outputs, Summary
from vcc_jax.batches.inputs import Arrays
from vcc_jax.configuration.keys import holds_code
from vcc_jax.errors import UserError, suggest
from vcc_jax.layers.context import Context, is_below
from vcc_jax.losses.registry import BoundTerm, bind_term
from vcc_jax.losses.term import Term
from vcc_jax.ops.elementwise import safe_divide
from vcc_jax.ops.platform import materialise, on_cpu
from vcc_jax.runs.fingerprints import fingerprint
from vcc_jax.runtime.devices import AXIS, Devices
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.training.optimizers import build_optimizer
from vcc_jax.training.plan import Plan, Stage
from vcc_jax.training.whole_batch import Shapes, gather, gather_outputs, shapes_of

State = dict[str, Any]  # "params", "batch_stats" and "optimizer".
Params = dict[str, Array]  # By path, such as "classifier/stem/layer0/conv/kernel".


def split_params(params: Variables, freeze: tuple[str, ...]) -> tuple[Params, Params]:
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
    small = [array.ravel() for array in arrays.values() if array.size < 2**14]
    large = [array.ravel() for array in arrays.values() if array.size >= 2**14]
    return jnp.sqrt(
        jnp.stack(
            [jnp.sum(part * part) for part in [*large, jnp.concatenate([jnp.zeros(0, jnp.float32), *small])]]
        ).sum()
    )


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
        self, params: Params, statistics: Variables, examples: Arrays, extras: dict[str, Any]
    ) -> tuple[Outputs, Batch, Variables]:
        root = jax.random.key(extras["seed"])

        def keys(purpose: int) -> PRNGKeyArray:
            return jax.vmap(jax.random.fold_in, (None, 0))(
                jax.random.fold_in(root, purpose), examples["position"]
            )

        batch = self.method.batch(examples, extras["summary"], keys(1))
        context = Context(
            train=True,
            valid=batch.valid if self.microbatch_size % len(self.devices.all) else None,
            keys=keys(2),
            step_key=jax.random.fold_in(jax.random.fold_in(root, 3), extras["step"]),
            progress=extras["progress"],
            axes=(AXIS,) if len(self.devices.all) > 1 else (),
            frozen=self.freeze,
            frozen_norm=self.freeze_norm,
            lone_example=self.microbatch_size == 1,
            remat=self.remat,
        )
        variables = {"params": unflatten_dict(params, sep="/"), "batch_stats": statistics}
        outputs, changed = self.method.model.clone(**extras["model"]).apply(
            variables, batch, context, mutable=["batch_stats"]
        )
        return outputs, batch, changed["batch_stats"]

    def _whole(
        self,
        outputs: Outputs,
        batch: Batch,
        params: Params,
        statistics: Variables,
        examples: Arrays,
        extras: dict[str, Any],
    ) -> tuple[Outputs, Batch]:
        """The outputs and batch as one device would have them. The compiler drops what no term reads."""
        shapes: list[tuple[dict[str, Shapes], Shapes]] = []

        def note_shapes(examples: Arrays) -> None:
            outputs, batch, _ = self._run_model(params, statistics, examples, extras)
            shapes.append(({name: shapes_of(output) for name, output in outputs.items()}, shapes_of(batch)))

        one_more = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype), examples)
        jax.eval_shape(note_shapes, one_more)
        (of_outputs, of_batch), size = shapes[0], self.microbatch_size
        return gather_outputs(outputs, of_outputs, size), gather(batch, of_batch, size)

    def forward(
        self, params: Params, statistics: Variables, examples: Arrays, extras: dict[str, Any]
    ) -> tuple[dict[str, Term], Variables]:
        """This device's share of one microbatch's terms and monitored values, and the new running statistics."""
        outputs, batch, new_statistics = self._run_model(params, statistics, examples, extras)
        devices = len(self.devices.all)
        local = [term for term in self.terms if term.per_example or devices == 1]
        values = {f"loss/{term.name}": term(outputs, batch) for term in local}
        if len(local) < len(self.terms):
            whole = self._whole(outputs, batch, params, statistics, examples, extras)
            # Every device computes the same term, and the devices' shares are added up.
            values |= {
                f"loss/{term.name}": Term(*(part / devices for part in term(*whole)))
                for term in self.terms
                if not term.per_example
            }
        values |= {
            name: Term.mean_of(value, batch.valid) for name, value in outputs.get("monitor", {}).items()
        }
        return jax.tree.map(lambda x: jnp.asarray(x, self.method.wide_dtype), values), new_statistics

    def _sum(self, tree: Any) -> Any:
        return jax.lax.psum(tree, AXIS) if len(self.devices.all) > 1 else tree

    def gradients(
        self, state: State, microbatches: Arrays, extras: dict[str, Any]
    ) -> tuple[Params, Variables, dict[str, Float[Array, ""]]]:
        """The loss's gradient over all devices and microbatches, new running statistics, and each term."""
        trained, frozen = split_params(state["params"], self.freeze)

        def counts_in(values: dict[str, Term]) -> dict[str, Array]:
            return {name: jax.lax.stop_gradient(term.count) for name, term in values.items()}

        def share_of_loss(
            trained: Params, statistics: Variables, examples: Arrays, counts: dict[str, Array] | None
        ) -> tuple[Any, tuple[Variables, dict[str, Any]]]:
            values, statistics = self.forward(trained | frozen, statistics, examples, extras)
            counts = counts or self._sum(counts_in(values))
            shares = {name: safe_divide(term.total, counts[name]) for name, term in values.items()}
            loss = sum(
                weight * _on_gradient(functools.partial(self.reached.add, name))(shares[f"loss/{name}"])
                for name, weight in extras["weights"].items()
            )
            return loss, (statistics, shares | {"loss": loss})

        differentiate = functools.partial(jax.grad(share_of_loss, has_aux=True), trained)
        if len(microbatches["valid"]) == 1:
            examples = jax.tree.map(lambda x: x[0], microbatches)
            gradients, (statistics, shares) = differentiate(state["batch_stats"], examples, None)
            return self._sum(gradients), statistics, self._sum(shares)

        # Each term is divided by its count over the whole batch, so counts come first. The compiler
        # drops whatever part of this forward pass they do not depend on.
        counted = jax.lax.map(
            lambda examples: counts_in(
                self.forward(trained | frozen, state["batch_stats"], examples, extras)[0]
            ),
            microbatches,
        )
        counts = self._sum(jax.tree.map(jnp.sum, counted))

        def accumulate(carry: tuple[Params, Variables], examples: Arrays) -> tuple[Any, dict[str, Array]]:
            gradients, (statistics, shares) = differentiate(carry[1], examples, counts)
            return (jax.tree.map(jnp.add, carry[0], gradients), statistics), shares

        start = (jax.tree.map(jnp.zeros_like, trained), state["batch_stats"])
        (gradients, statistics), shares = jax.lax.scan(accumulate, start, microbatches)
        return self._sum(gradients), statistics, self._sum(jax.tree.map(jnp.sum, shares))

    def train_step(
        self, state: State, microbatches: Arrays, extras: dict[str, Any]
    ) -> tuple[State, dict[str, Array]]:
        gradients, statistics, metrics = self.gradients(state, microbatches, extras)
        trained, frozen = split_params(state["params"], self.freeze)
        gradients = jax.tree.map(materialise, gradients)
        norm = _norm(gradients)
        # Waiting for the norm also tells XLA that nothing still reads a parameter, so it updates them in place.
        rate = jnp.where(jnp.isfinite(norm), extras["optimizer"]["learning_rate"], 0)
        optimizer = build_optimizer(self.optimizer, extras["optimizer"] | {"learning_rate": rate})
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"], trained)
        params = unflatten_dict(optax.apply_updates(trained, updates) | frozen, sep="/")
        state = {"params": params, "batch_stats": statistics, "optimizer": optimizer_state}
        return state, metrics | {"gradient_norm": norm}


@functools.lru_cache(maxsize=4)
def _compiled(program: Program) -> tuple[Program, Any]:
    return program, program.devices.pmap(program.train_step, donate=True)


class Step:
    """Runs one stage of a plan a step at a time. Call it within `method.numerics()`."""

    def __init__(self, method: Method, plan: Plan, stage: Stage, devices: Devices, summary: Summary) -> None:
        config = plan.config
        self.plan, self.stage, self.devices = plan, stage, devices
        method, self._model_numbers = method.with_model(**stage.model).split_traced()
        microbatch_size = config.train.microbatch_size or config.train.batch_size
        terms = tuple(bind_term(name, config.loss[name].to_dict()) for name in stage.terms)
        model_code = [value for value in config.model.values() if holds_code(value)]
        self.program, self.function = _compiled(
            Program(
                method,
                terms,
                (fingerprint([terms, model_code]), *(id(term.function) for term in terms)),
                config.train.optimizer,
                stage.freeze,
                config.train.freeze_norm,
                config.remat,
                devices,
                microbatch_size,
            )
        )
        self.slots = devices.slots(config.train.batch_size, config.train.batch_size // microbatch_size)
        self._summary = devices.replicate(method.cast(summary))
        # XLA's CPU backend drops remat's barriers, and then keeps every activation after all. pmap takes an
        # option against that only when it is compiled ahead, which does not work across hosts.
        self._keeps_barriers = config.remat and on_cpu() and jax.process_count() == 1
        self._by_shapes: dict[Any, jax.stages.Compiled] = {}

    def fresh_state(self, variables: Variables) -> State:
        """The variables with a new optimiser state, on the host."""
        trained, _ = split_params(variables["params"], self.stage.freeze)
        numbers = self.plan.numbers(self.stage, self.stage.start)["optimizer"]
        shapes = jax.eval_shape(build_optimizer(self.program.optimizer, numbers).init, trained)
        optimizer = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        return {
            "params": variables["params"],
            "batch_stats": variables["batch_stats"],
            "optimizer": optimizer,
        }

    def extras(self, step: int) -> dict[str, Any]:
        numbers = self.plan.numbers(self.stage, step) | {"model": self._model_numbers}
        counters = {"seed": np.uint32(self.plan.config.seed), "step": np.uint32(step)}
        return self.program.method.cast(numbers) | counters | {"summary": self._summary}

    def compiled(self, state: State, examples: Arrays) -> jax.stages.Compiled:
        shapes = tuple(array.shape for array in jax.tree.leaves(examples))
        if shapes not in self._by_shapes:
            options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if self._keeps_barriers else None
            lowered = self.function.lower(state, examples, self.extras(self.stage.start))
            self._by_shapes[shapes] = lowered.compile(options)
        return self._by_shapes[shapes]

    def __call__(self, state: State, examples: Arrays, step: int) -> tuple[State, dict[str, Array]]:
        """Takes the step that follows `step` finished ones. The old state's memory is reused."""
        function = self.compiled(state, examples) if self._keeps_barriers else self.function
        return function(state, examples, self.extras(step))

"""What one training step computes, for every method. All of it runs under jit."""

import contextlib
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

from vcc_jax.batches.augment import BoundAugmentation
from vcc_jax.batches.batch import Batch, DatasetStats
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.batches.hooks import TracedOptions
from vcc_jax.errors import UserError, suggest
from vcc_jax.layers.context import Context, is_below
from vcc_jax.losses.term import Term
from vcc_jax.ops.elementwise import safe_divide
from vcc_jax.ops.normalisation import NormGroups
from vcc_jax.ops.platform import uses_cpu_kernels
from vcc_jax.runtime.devices import AXIS, Devices, Tree
from vcc_jax.runtime.method import Collection, Method, Variables
from vcc_jax.runtime.program_names import NOT_IN_NAME
from vcc_jax.runtime.terms import LossContext, Terms, example_keys
from vcc_jax.runtime.whole_batch import gather_batch, gather_rows, own_share
from vcc_jax.training.fusion import FusedArrays, Stacks, global_norm, in_own_layout, summed_in_buckets
from vcc_jax.training.optimizers import MakeOptimizer, build_optimizer
from vcc_jax.training.schedule import Hyperparams

Params = dict[str, Array]  # By path, such as "classifier/stem/layer0/conv/kernel".
Metrics = dict[str, Float[Array, ""]]  # By their names in the log.

# Each use of random numbers has a stream of its own.
_AUGMENTATION, _DROPOUT, _WHOLE_STEP, _TERMS = 1, 2, 3, 4


class State(NamedTuple):
    """What a step changes. Checkpoints name their arrays by these fields."""

    params: Collection
    batch_stats: Collection
    optimizer: optax.OptState
    average: Variables | None = None  # Of the variables over the stage so far, with `train.ema`.

    @property
    def variables(self) -> Variables:
        return {"params": self.params, "batch_stats": self.batch_stats}


class StepArgs(NamedTuple):
    """A step's arguments besides its state and batch. New values need no new compilation."""

    numbers: Hyperparams
    model: dict[str, float]  # The model's traced fields.
    options: dict[str, TracedOptions]  # Of the terms and augmentations, by their keys.
    seed: np.uint32
    step: np.uint32
    summary: DatasetStats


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


def _on_gradient(callback: Callable[[], None]) -> Callable[[Array], Array]:
    """The identity. While a gradient is traced, it calls back only if its input depends on a parameter."""
    identity = jax.custom_jvp(lambda value: value)

    @identity.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        callback()
        return primals[0], tangents[0]

    return identity


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """All that shapes the compiled step. The numbers that sweeps vary are its arguments instead."""

    method: Method
    terms: Terms = dataclasses.field(compare=False)
    augmentations: tuple[BoundAugmentation, ...] = dataclasses.field(compare=False)
    optimizer: str | MakeOptimizer = dataclasses.field(compare=False)
    # It stands for the last three, which may be unhashable.
    code: tuple[int | str, ...] = dataclasses.field(metadata=NOT_IN_NAME)
    freeze: tuple[str, ...]
    freeze_norm: bool
    remat: bool
    devices: Devices = dataclasses.field(metadata=NOT_IN_NAME)
    microbatch_size: int
    norm_group: int | None
    # For a pack: no part's update depends on another's just to be faster, which would keep it from being shared.
    keeps_parts_apart: bool = False
    # Filled while tracing: the terms whose gradient reaches a trained parameter.
    reached: set[str] = dataclasses.field(default_factory=set, compare=False, metadata=NOT_IN_NAME)
    # Filled once checks.py has traced it without a mistake: the paths of its parameters.
    checked_paths: list[str] = dataclasses.field(default_factory=list, compare=False, metadata=NOT_IN_NAME)

    def _augmented(self, augmentation: BoundAugmentation, batch: Batch, keys: PRNGKeyArray) -> Batch:
        if augmentation.per_example or len(self.devices.all) == 1:
            return augmentation(batch, keys)
        # Every device changes the whole batch in the same way, and keeps its own rows.
        whole = augmentation(
            gather_batch(batch, self.microbatch_size), gather_rows(keys, self.microbatch_size)
        )
        return own_share(whole, len(batch.valid))

    def batch(self, examples: DeviceExamples, extras: StepArgs, keys: PRNGKeyArray) -> Batch:
        """This device's share of a microbatch, augmented and normalised."""
        augmentations = [each.with_traced(extras.options[each.key]) for each in self.augmentations]
        batch = self.method.plain_batch(examples, extras.summary)
        for augmentation in augmentations:
            if not augmentation.normalised:
                batch = self._augmented(augmentation, batch, keys)
        batch = self.method.normalised(batch)
        for augmentation in augmentations:
            if augmentation.normalised:
                batch = self._augmented(augmentation, batch, keys)
        return batch

    def run_model(
        self, params: Params, statistics: Collection, examples: DeviceExamples, extras: StepArgs
    ) -> tuple[LossContext, Collection]:
        """This device's pass over one microbatch, and the new running statistics."""
        root = jax.random.key(extras.seed)

        def keys(purpose: int) -> PRNGKeyArray:
            return example_keys(jax.random.fold_in(root, purpose), examples["position"])

        is_padded = self.microbatch_size % len(self.devices.all) > 0
        axis = AXIS if len(self.devices.all) > 1 else None
        batch = self.batch(examples, extras, keys(_AUGMENTATION))
        context = Context(
            train=True,
            valid=examples["valid"] if is_padded else None,
            keys=keys(_DROPOUT),
            step_key=jax.random.fold_in(jax.random.fold_in(root, _WHOLE_STEP), extras.step),
            progress=extras.numbers.progress,
            axes=(axis,) if axis else (),
            groups=NormGroups(self.norm_group, len(batch.valid), axis) if self.norm_group else None,
            frozen=self.freeze,
            frozen_norm=self.freeze_norm,
            lone_example=(self.norm_group or self.microbatch_size) == 1,
            remat=self.remat,
        )
        variables: Variables = {"params": unflatten_dict(params, sep="/"), "batch_stats": statistics}
        method = self.method.with_model(**extras.model)
        outputs, statistics = method.run_in_training(variables, batch, context, examples.get("stored"))
        return LossContext(method, variables, context, batch, outputs, keys(_TERMS)), statistics

    def forward(
        self, params: Params, statistics: Collection, examples: DeviceExamples, extras: StepArgs
    ) -> tuple[dict[str, Term], Collection]:
        """This device's share of one microbatch's terms and monitored values, and the new running statistics."""
        own, new_statistics = self.run_model(params, statistics, examples, extras)
        terms = self.terms.with_traced(extras.options)
        values = terms.shares(own, len(self.devices.all), self.microbatch_size) | own.monitored()
        return jax.tree.map(lambda x: jnp.asarray(x, self.method.wide_dtype), values), new_statistics

    def _sum(self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, AXIS) if len(self.devices.all) > 1 else tree

    @property
    def _joins(self) -> bool:
        """Whether small arrays are worked on together, which saves an accelerator hundreds of launches."""
        return not (uses_cpu_kernels() or self.keeps_parts_apart)

    def _pooled(self, old: Collection, new: Collection, microbatches: DeviceExamples) -> Collection:
        """With `norm_group`, each device has moved the running statistics towards those of its own groups."""
        if not self.norm_group or len(self.devices.all) == 1:
            return new
        share = microbatches["valid"][0].sum(dtype=self.method.wide_dtype) / self.microbatch_size
        leaves, structure = jax.tree.flatten_with_path(old)
        joining = FusedArrays.of_state(leaves) if self._joins else FusedArrays([None] * len(leaves))
        before, after = (joining.join(jax.tree.leaves(tree)) for tree in (old, new))
        moves = self._sum([share * (end - start) for start, end in zip(before, after, strict=True)])
        return jax.tree.unflatten(structure, joining.part(jax.tree.map(jnp.add, before, moves)))

    def gradients(
        self, state: State, microbatches: DeviceExamples, extras: StepArgs
    ) -> tuple[Params, Collection, Metrics]:
        """This device's share of the loss's gradient, its new running statistics, and each whole term."""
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
            return gradients, statistics, self._sum(shares)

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
        return gradients, statistics, self._sum(jax.tree.map(jnp.sum, shares))

    def _summed(self, gradients: Params) -> tuple[Params, Float[Array, ""]]:
        """Over the devices, with the norm."""
        if self._joins and len(self.devices.all) > 1:
            return summed_in_buckets(gradients, AXIS)
        gradients = jax.tree.map(in_own_layout, self._sum(gradients))
        return gradients, global_norm(gradients.values())

    def train_step(
        self, state: State, microbatches: DeviceExamples, extras: StepArgs
    ) -> tuple[State, Metrics]:
        gradients, statistics, metrics = self.gradients(state, microbatches, extras)
        trained, frozen = split_params(state.params, self.freeze)
        numbers, optimizer_state = extras.numbers.optimizer, state.optimizer
        # A user's optimiser may go by a parameter's name, shape or norm.
        stacks = (
            Stacks(trained, numbers.rate_factors or ())
            if self._joins and isinstance(self.optimizer, str)
            else None
        )
        if stacks:
            gradients, optimizer_state, trained = stacks.stacked((gradients, optimizer_state, trained))
        gradients, norm = self._summed(gradients)
        if not self.keeps_parts_apart:
            # Waiting for the norm tells XLA that nothing still reads a parameter, so it updates them in place.
            numbers = numbers._replace(learning_rate=jnp.where(jnp.isfinite(norm), numbers.learning_rate, 0))
        # Optax jits some functions of whole trees, which would tie all parameters together in the trace.
        with jax.disable_jit() if self.keeps_parts_apart else contextlib.nullcontext():
            updates, optimizer_state = build_optimizer(self.optimizer, numbers).update(
                gradients, optimizer_state, trained
            )
        trained = optax.apply_updates(trained, updates)
        if stacks:
            optimizer_state, trained = stacks.unstacked((optimizer_state, trained))
        params = unflatten_dict(trained | frozen, sep="/")
        new = State(params, self._pooled(state.batch_stats, statistics, microbatches), optimizer_state)
        if (share := extras.numbers.average_share) is not None:
            moved = jax.tree.map(lambda old, now: old + share * (now - old), state.average, new.variables)
            new = new._replace(average=moved)
        return new, metrics | {"gradient_norm": norm}

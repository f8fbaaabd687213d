"""The three compiled forms of the training step: for one run, cut in two, and for many runs at once.

Each is made from shapes alone, and is kept for later runs of this process.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.runtime.devices import AXIS
from vcc_jax.runtime.executables import Executable, Signature
from vcc_jax.training.joining import FusedArrays
from vcc_jax.training.sharing import Leaves, Sharing
from vcc_jax.training.train_step import Metrics, StepArgs, TrainStep

_KEPT = 8


def _executable(
    function: Callable[..., object],
    program: TrainStep,
    purpose: str,
    form: object,
    out_axes: tuple[None, int] | None = None,
) -> Executable:
    """`function` takes the state, whose memory it reuses, then what each device has, then what all have."""
    options = None
    if program.remat and program.devices.are_cpus:
        from vcc_jax.runtime.devices import KEEP_REMAT_BARRIERS

        options = KEEP_REMAT_BARRIERS
    devices = program.devices.all
    mapped = jax.pmap(
        function, AXIS, in_axes=(None, 0, None), out_axes=out_axes, devices=devices, donate_argnums=0
    )
    return Executable(mapped, devices, purpose, (purpose, program, form), program.reached, options)


class Single(NamedTuple):
    joining: FusedArrays
    step: Executable

    def stand_ins(self, state: Signature) -> Leaves:
        """For the step's first argument."""
        return jax.eval_shape(self.joining.join, jax.tree.leaves(state.stand_ins()))


@functools.lru_cache(maxsize=_KEPT)
def single(program: TrainStep, state: Signature, joins: bool) -> Single:
    leaves = jax.tree.leaves_with_path(state.stand_ins())
    joining = FusedArrays.of_state(leaves) if joins else FusedArrays([None] * len(leaves))

    def train_step(joined: Leaves, examples: DeviceExamples, extras: StepArgs) -> tuple[object, Metrics]:
        new, metrics = program.train_step(state.structure.unflatten(joining.part(joined)), examples, extras)
        return joining.join(jax.tree.leaves(new)), metrics

    return Single(joining, _executable(train_step, program, "the training step", (str(state), joins)))


class Cut(NamedTuple):
    is_own: list[bool]  # For each leaf of the state.
    common: Executable
    own: Executable


@functools.lru_cache(maxsize=_KEPT)
def cut(program: TrainStep, arguments: Signature, differs: tuple[bool, ...]) -> Cut:
    sharing, form = Sharing(program, arguments.stand_ins(), differs), (str(arguments), differs)
    return Cut(
        sharing.is_own,
        _executable(sharing.common_part(), program, "the pack's common work", form, out_axes=(None, 0)),
        _executable(sharing.own_part(), program, "each trial's own work", form),
    )


class Vectorised(NamedTuple):
    is_own: list[bool]
    common: FusedArrays
    own: FusedArrays  # Its arrays have a first axis for the runs, as have the metrics.
    step: Executable

    def stand_ins(self, state: Signature, lanes: int) -> tuple[Leaves, Leaves]:
        """For the step's first argument."""
        own, common = own_and_common(jax.tree.leaves(state.stand_ins()), self.is_own)
        own, common = jax.eval_shape(self.own.join, own), jax.eval_shape(self.common.join, common)
        return [like.update(shape=(lanes, *like.shape)) for like in own], common


def own_and_common(leaves: Sequence[object], is_own: Sequence[bool]) -> tuple[list, list]:
    is_common = [not flag for flag in is_own]
    return list(itertools.compress(leaves, is_own)), list(itertools.compress(leaves, is_common))


def merged(own: Sequence[object], common: Sequence[object], is_own: Sequence[bool]) -> list:
    """Undoes `own_and_common`."""
    sources = {True: iter(own), False: iter(common)}
    return [next(sources[flag]) for flag in is_own]


@functools.lru_cache(maxsize=_KEPT)
def vectorised(program: TrainStep, arguments: Signature, differs: tuple[bool, ...]) -> Vectorised:
    """vmap leaves alone what depends on no mapped input, so the common work is done once here too."""
    sharing = Sharing(program, arguments.stand_ins(), differs)
    whole, is_own = sharing.whole(), sharing.is_own
    given_differs = differs[len(is_own) :]
    state = jax.tree.leaves_with_path(arguments.stand_ins()[0])
    own_joining, common_joining = map(FusedArrays.of_state, own_and_common(state, is_own))

    def of_one_run(own: Leaves, common: Leaves, given: Leaves) -> tuple[object, Metrics]:
        new, metrics = whole(merged(own_joining.part(own), common_joining.part(common), is_own), given)
        new_own, new_common = own_and_common(new, is_own)
        return (own_joining.join(new_own), common_joining.join(new_common)), metrics

    def train_step(
        state: tuple[Leaves, Leaves], batches: list[DeviceExamples], extras: list[StepArgs]
    ) -> tuple[object, Metrics]:
        by_leaf = zip(*map(jax.tree.leaves, zip(batches, extras, strict=True)), strict=True)
        given = [
            jnp.stack(each) if flag else each[0] for each, flag in zip(by_leaf, given_differs, strict=True)
        ]
        axes = [0 if flag else None for flag in given_differs]
        return jax.vmap(of_one_run, (0, None, axes), ((0, None), 0), axis_size=len(extras))(*state, given)

    step = _executable(train_step, program, "the pack's training step", (str(arguments), differs))
    return Vectorised(is_own, common_joining, own_joining, step)

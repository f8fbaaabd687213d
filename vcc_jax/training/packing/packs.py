"""A pack holds the states of one or more runs on the devices, and takes their steps together.

A CPU is busy with one run, so it does the common work once and then loops over the runs. An accelerator has
room to spare, and takes all runs in each launch.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.ops.platform import uses_cpu_kernels
from vcc_jax.runtime.devices import AXIS, bytes_in, scratch_bytes
from vcc_jax.runtime.executables import Executable, Signature
from vcc_jax.training.fusion import FusedArrays
from vcc_jax.training.packing.shared_subgraph import Leaves, SharedSubgraph, differing, differing_args
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train_step import Metrics, State, StepArgs, TrainStep

# Each is made from shapes alone, and is kept for later runs of this process.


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
    sharing, form = SharedSubgraph(program, arguments.stand_ins(), differs), (str(arguments), differs)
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
    sharing = SharedSubgraph(program, arguments.stand_ins(), differs)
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


Batches = Mapping[
    int, DeviceExamples
]  # By lane, which is a run's place in its pack. One that has left has none.


class Member(NamedTuple):
    step: StageStep
    state: State  # On the host.
    steps: range  # That it is to take.


@dataclasses.dataclass(frozen=True)
class Result:
    """One run's metrics of one step, still on the devices."""

    metrics: Metrics
    lane: int | tuple[()] = ()  # The index of its own numbers in the arrays.


class Pack(abc.ABC):
    """Call it within `method.numerics()`. Its states go to the devices with the first step."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._steps = [(member.step, member.steps) for member in members]
        self._waiting = [jax.tree.leaves(member.state) for member in members]
        self._layout = Signature.of(members[0].state)
        self.program, self.devices = members[0].step.program, members[0].step.devices
        self.common_share = 0.0  # Of the parameters.

    def advance(self, batches: Batches, offset: int) -> dict[int, Result]:
        """Queues the step that follows `offset` earlier ones, for each run that is given a batch."""
        if self._waiting:
            self._place(self._waiting)
            self._waiting = []
        return self._advance(batches, {lane: self._extras(lane, offset) for lane in batches})

    def state(self, lane: int) -> State:
        """It is valid until the next step, which reuses its memory."""
        return self._layout.structure.unflatten(self._waiting[lane] if self._waiting else self._leaves(lane))

    def runs_that_fit(self, examples: DeviceExamples, room: float) -> int:
        """By the compiler's figures, and with room for a copy of each run's state while it is saved."""
        fixed, for_each = self._bytes_needed(examples)
        return int((room - fixed) / (for_each + bytes_in(self._layout.stand_ins())))

    def _extras(self, lane: int, offset: int) -> StepArgs:
        step, steps = self._steps[lane]
        return step.extras(steps[offset])

    def _note_sharing(self, is_own: Sequence[bool]) -> None:
        params = jax.tree.leaves(self._layout.stand_ins().params)  # They are the state's first leaves.
        self.common_share = bytes_in(own_and_common(params, is_own)[1]) / bytes_in(params)

    @abc.abstractmethod
    def _place(self, states: list[list]) -> None: ...

    @abc.abstractmethod
    def _advance(self, batches: Batches, extras: Mapping[int, StepArgs]) -> dict[int, Result]: ...

    @abc.abstractmethod
    def _leaves(self, lane: int) -> list: ...

    @abc.abstractmethod
    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        """For the pack as a whole, and for each run."""


class SequentialPack(Pack):
    """A single run or, on a CPU, runs that have no work in common."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(members)
        self._form = single(self.program, self._layout, joins=not uses_cpu_kernels())

    def compiled(self, examples: DeviceExamples) -> jax.stages.Compiled:
        return self._form.step.compiled(self._form.stand_ins(self._layout), examples, self._extras(0, 0))

    def _place(self, states: list[list]) -> None:
        self._states = [self.devices.replicate(self._form.joining.join(state)) for state in states]

    def _advance(self, batches: Batches, extras: Mapping[int, StepArgs]) -> dict[int, Result]:
        results = {}
        for lane, examples in batches.items():
            self._states[lane], metrics = self._form.step(self._states[lane], examples, extras[lane])
            results[lane] = Result(metrics)
        return results

    def _leaves(self, lane: int) -> list:
        return self._form.joining.part_outside_jit(self._states[lane])

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        return scratch_bytes(self.compiled(examples)), bytes_in(self._layout.stand_ins())


class SplitPack(Pack):
    """Runs on a CPU that see the same batches."""

    def __init__(self, members: Sequence[Member], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(members)
        self._cut = cut(self.program, arguments, differs)
        self._note_sharing(self._cut.is_own)

    def _place(self, states: list[list]) -> None:
        parts = [own_and_common(state, self._cut.is_own) for state in states]
        self._own = [self.devices.replicate(own) for own, _ in parts]
        self._common = self.devices.replicate(parts[0][1])

    def _advance(self, batches: Batches, extras: Mapping[int, StepArgs]) -> dict[int, Result]:
        first, results = min(batches), {}
        self._common, handed_on = self._cut.common(self._common, batches[first], extras[first])
        for lane, examples in batches.items():
            self._own[lane], metrics = self._cut.own(
                self._own[lane], (handed_on, examples), (extras[lane], self._common)
            )
            results[lane] = Result(metrics)
        return results

    def _leaves(self, lane: int) -> list:
        return merged(self._own[lane], self._common, self._cut.is_own)

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        own, common = own_and_common(jax.tree.leaves(self._layout.stand_ins()), self._cut.is_own)
        extras = self._extras(0, 0)
        first = self._cut.common.compiled(common, examples, extras)
        handed_on = Signature.of(first.out_info[1]).stand_ins()
        second = self._cut.own.compiled(own, (handed_on, examples), (extras, common))
        fixed = bytes_in(common) + max(scratch_bytes(first), scratch_bytes(second) + bytes_in(handed_on))
        return fixed, bytes_in(own)


class VmapPack(Pack):
    """Runs on an accelerator. One that has left keeps its lane, which computes on another's inputs unread."""

    def __init__(self, members: Sequence[Member], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(members)
        self._form = vectorised(self.program, arguments, differs)
        self._note_sharing(self._form.is_own)

    def _place(self, states: list[list]) -> None:
        parts = [own_and_common(state, self._form.is_own) for state in states]
        by_array = zip(*(self._form.own.join(own) for own, _ in parts), strict=True)
        own = [self.devices.replicate(np.stack(lanes)) for lanes in by_array]
        self._state = own, self.devices.replicate(self._form.common.join(parts[0][1]))

    def _advance(self, batches: Batches, extras: Mapping[int, StepArgs]) -> dict[int, Result]:
        sources = [lane if lane in batches else min(batches) for lane in range(len(self._steps))]
        self._state, metrics = self._form.step(
            self._state, [batches[lane] for lane in sources], [extras[lane] for lane in sources]
        )
        return {lane: Result(metrics, lane) for lane in batches}

    def _leaves(self, lane: int) -> list:
        own, common = self._state
        of_lane = self._form.own.part_outside_jit(_rows_at(own, lane))
        return merged(of_lane, self._form.common.part_outside_jit(common), self._form.is_own)

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        lanes = len(self._steps)
        state = self._form.stand_ins(self._layout, lanes)
        compiled = self._form.step.compiled(state, [examples] * lanes, [self._extras(0, 0)] * lanes)
        return bytes_in(state[1]), (bytes_in(state[0]) + scratch_bytes(compiled)) / lanes


@jax.jit
def _rows_at(arrays: list[jax.Array], row: int) -> list[jax.Array]:
    return [array[row] for array in arrays]


def make_pack(members: Sequence[Member], examples: DeviceExamples, shares_batches: bool) -> Pack:
    """`examples` is any of their batches. With `shares_batches`, all runs are always given the same one."""
    if len(members) == 1 or (uses_cpu_kernels() and not shares_batches):
        return SequentialPack(members)
    steps, states, courses = zip(*members, strict=True)
    differs = (
        *differing(states),
        *[not shares_batches] * len(jax.tree.leaves(examples)),
        *differing_args(steps, courses),
    )
    arguments = Signature.of((states[0], examples, steps[0].extras(courses[0].start)))
    return (SplitPack if uses_cpu_kernels() else VmapPack)(members, arguments, differs)

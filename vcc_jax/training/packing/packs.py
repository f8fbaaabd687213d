"""A pack holds the states of several runs on the devices, and takes their steps together.

A CPU is busy with one run, so it does the shared work once and then loops over the runs. An accelerator has
room to spare, and takes all runs in each launch. A run's place in its pack is its *lane*.
"""

import abc
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.ops.platform import on_cpu
from vcc_jax.runtime.compilation import Executable, Signature, traced_once
from vcc_jax.runtime.devices import bytes_in, scratch_bytes
from vcc_jax.training.fusion import FusedArrays
from vcc_jax.training.packing.shared_subgraph import SharedSubgraph, differing, differing_args
from vcc_jax.training.stage_step import DeviceState, Leaves, StageStep, fused_step, pmap_step
from vcc_jax.training.train_step import State, StepArgs, StepReport, TrainStep

Batches = Mapping[int, DeviceExamples]  # By lane. A run that has left its pack has none.


def _split(leaves: Sequence[object], is_per_trial: Sequence[bool]) -> tuple[list, list]:
    """The per-trial leaves and the shared ones."""
    is_shared = [not flag for flag in is_per_trial]
    return list(itertools.compress(leaves, is_per_trial)), list(itertools.compress(leaves, is_shared))


def _merge(per_trial: Sequence[object], shared: Sequence[object], is_per_trial: Sequence[bool]) -> list:
    """The leaves that `_split` was given."""
    sources = {True: iter(per_trial), False: iter(shared)}
    return [next(sources[flag]) for flag in is_per_trial]


class Pack(abc.ABC):
    """Runs that share a compiled step. Call it within `method.numerics()`, and `place` it before its first step."""

    def __init__(self, steps: Sequence[StageStep], state: Signature) -> None:
        self.steps, self.program, self.devices = steps, steps[0].program, steps[0].devices
        self._signature = state
        self._is_per_trial = [True] * len(state.leaves)

    @abc.abstractmethod
    def place(self, states: Sequence[State]) -> None:
        """Sends the runs' states to the devices."""

    @abc.abstractmethod
    def advance(self, batches: Batches, offset: int) -> dict[int, StepReport]:
        """Queues the step that follows `offset` earlier ones of this pack, for each run that is given a batch."""

    @abc.abstractmethod
    def state(self, lane: int) -> State:
        """One run's state, which is valid until the next step reuses its memory."""

    @abc.abstractmethod
    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        """The memory that the pack needs as a whole, and for each run."""

    def runs_that_fit(self, examples: DeviceExamples, room: float) -> int:
        """How many runs have room by the compiler's figures, each with a copy of its state while that is saved."""
        fixed, for_each = self._bytes_needed(examples)
        return int((room - fixed) / (for_each + bytes_in(self._signature.abstract_values())))

    @property
    def shared_fraction(self) -> float:
        """The fraction of the parameters that all runs share."""
        # They are the state's first leaves.
        params = jax.tree.leaves(self._signature.abstract_values().params)
        return bytes_in(_split(params, self._is_per_trial)[1]) / bytes_in(params)

    def _args(self, lane: int, offset: int) -> StepArgs:
        return self.steps[lane].args(self.steps[lane].steps[offset])

    def _abstract_parts(self) -> tuple[list, list]:
        return _split(jax.tree.leaves(self._signature.abstract_values()), self._is_per_trial)


class SequentialPack(Pack):
    """A pack of one, or on a CPU one of runs that have no work in common."""

    def place(self, states: Sequence[State]) -> None:
        self._states = [DeviceState(step, state) for step, state in zip(self.steps, states, strict=True)]

    def advance(self, batches: Batches, offset: int) -> dict[int, StepReport]:
        return {
            lane: self._states[lane].advance(examples, self.steps[lane].steps[offset])
            for lane, examples in batches.items()
        }

    def state(self, lane: int) -> State:
        return self._states[lane].get()

    def compiled(self, examples: DeviceExamples) -> jax.stages.Compiled:
        fused, train_step = fused_step(self.program, self._signature)
        return train_step.compiled(
            jax.eval_shape(fused.stack, self._abstract_parts()[0]), examples, self._args(0, 0)
        )

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        return scratch_bytes(self.compiled(examples)), bytes_in(self._signature.abstract_values())


@traced_once
def _split_step(
    program: TrainStep, arguments: Signature, differs: tuple[bool, ...]
) -> tuple[list[bool], Executable, Executable]:
    """Which of the state's leaves are per-trial, the shared part of the step, and its per-trial part."""
    graph = SharedSubgraph(program, arguments.abstract_values(), differs)
    shared = pmap_step(graph.shared_part(), program, "the pack's shared work", out_axes=(None, 0))
    return graph.is_per_trial, shared, pmap_step(graph.per_trial_part(), program, "each trial's own work")


class SplitPack(Pack):
    """Runs on a CPU that see the same batches. Their shared work is done once, and the rest run by run."""

    def __init__(self, steps: Sequence[StageStep], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(steps, Signature.of(arguments.abstract_values()[0]))
        self._is_per_trial, self._shared_step, self._trial_step = _split_step(
            self.program, arguments, differs
        )

    def place(self, states: Sequence[State]) -> None:
        parts = [_split(jax.tree.leaves(state), self._is_per_trial) for state in states]
        self._per_trial = [self.devices.replicate(per_trial) for per_trial, _ in parts]
        self._shared = self.devices.replicate(parts[0][1])

    def advance(self, batches: Batches, offset: int) -> dict[int, StepReport]:
        first, reports = min(batches), {}
        self._shared, handed_on = self._shared_step(self._shared, batches[first], self._args(first, offset))
        for lane, examples in batches.items():
            self._per_trial[lane], reports[lane] = self._trial_step(
                self._per_trial[lane], (handed_on, examples), (self._args(lane, offset), self._shared)
            )
        return reports

    def state(self, lane: int) -> State:
        return self._signature.structure.unflatten(
            _merge(self._per_trial[lane], self._shared, self._is_per_trial)
        )

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        (per_trial, shared), args = self._abstract_parts(), self._args(0, 0)
        first = self._shared_step.compiled(shared, examples, args)
        handed_on = Signature.of(first.out_info[1]).abstract_values()
        second = self._trial_step.compiled(per_trial, (handed_on, examples), (args, shared))
        scratch = max(scratch_bytes(first), scratch_bytes(second) + bytes_in(handed_on))
        return bytes_in(shared) + scratch, bytes_in(per_trial)


class _VmapStep(NamedTuple):
    is_per_trial: list[bool]
    per_trial: FusedArrays  # Its arrays have a first axis for the lanes, as have the metrics.
    shared: FusedArrays
    train_step: Executable


@traced_once
def _vmap_step(program: TrainStep, arguments: Signature, differs: tuple[bool, ...]) -> _VmapStep:
    """The step for all lanes at once. vmap leaves alone what depends on no mapped input, so that runs once."""
    graph = SharedSubgraph(program, arguments.abstract_values(), differs)
    whole, is_per_trial = graph.whole(), graph.is_per_trial
    given_differs = differs[len(is_per_trial) :]
    state = jax.tree.leaves_with_path(arguments.abstract_values()[0])
    fused_per_trial, fused_shared = map(FusedArrays.of_state, _split(state, is_per_trial))

    def one_lane(per_trial: Leaves, shared: Leaves, given: Leaves) -> tuple[object, StepReport]:
        old = _merge(fused_per_trial.unstack(per_trial), fused_shared.unstack(shared), is_per_trial)
        new, report = whole(old, given)
        per_trial, shared = _split(new, is_per_trial)
        return (fused_per_trial.stack(per_trial), fused_shared.stack(shared)), report

    def train_step(
        state: tuple[Leaves, Leaves], batches: list[DeviceExamples], args: list[StepArgs]
    ) -> tuple[object, StepReport]:
        by_leaf = zip(*map(jax.tree.leaves, zip(batches, args, strict=True)), strict=True)
        given = [
            jnp.stack(lanes) if flag else lanes[0] for lanes, flag in zip(by_leaf, given_differs, strict=True)
        ]
        axes = [0 if flag else None for flag in given_differs]
        return jax.vmap(one_lane, (0, None, axes), ((0, None), 0), axis_size=len(args))(*state, given)

    executable = pmap_step(train_step, program, "the pack's training step")
    return _VmapStep(is_per_trial, fused_per_trial, fused_shared, executable)


@jax.jit
def _rows_at(arrays: list[jax.Array], row: int) -> list[jax.Array]:
    return [array[row] for array in arrays]


class VmapPack(Pack):
    """Runs on an accelerator. The lane of a run that has left computes on another's inputs, and nobody reads it."""

    def __init__(self, steps: Sequence[StageStep], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(steps, Signature.of(arguments.abstract_values()[0]))
        self._step = _vmap_step(self.program, arguments, differs)
        self._is_per_trial = self._step.is_per_trial

    def place(self, states: Sequence[State]) -> None:
        parts = [_split(jax.tree.leaves(state), self._is_per_trial) for state in states]
        by_array = zip(*(self._step.per_trial.stack(per_trial) for per_trial, _ in parts), strict=True)
        per_trial = [self.devices.replicate(np.stack(lanes)) for lanes in by_array]
        self._state = per_trial, self.devices.replicate(self._step.shared.stack(parts[0][1]))

    def advance(self, batches: Batches, offset: int) -> dict[int, StepReport]:
        sources = [lane if lane in batches else min(batches) for lane in range(len(self.steps))]
        self._state, report = self._step.train_step(
            self._state, [batches[lane] for lane in sources], [self._args(lane, offset) for lane in sources]
        )
        return {lane: report.replace(lane=lane) for lane in batches}

    def state(self, lane: int) -> State:
        per_trial = self._step.per_trial.unstack_on_host(_rows_at(self._state[0], lane))
        shared = self._step.shared.unstack_on_host(self._state[1])
        return self._signature.structure.unflatten(_merge(per_trial, shared, self._is_per_trial))

    def _abstract_arguments(self, examples: DeviceExamples) -> tuple[tuple[Leaves, Leaves], list, list]:
        lanes, (per_trial, shared) = len(self.steps), self._abstract_parts()
        per_trial = jax.eval_shape(self._step.per_trial.stack, per_trial)
        state = (
            [like.update(shape=(lanes, *like.shape)) for like in per_trial],
            jax.eval_shape(self._step.shared.stack, shared),
        )
        return state, [examples] * lanes, [self._args(0, 0)] * lanes

    def lower(self, examples: DeviceExamples) -> jax.stages.Lowered:
        return self._step.train_step.function.lower(
            *Signature.of(self._abstract_arguments(examples)).abstract_values()
        )

    def _bytes_needed(self, examples: DeviceExamples) -> tuple[float, float]:
        arguments = self._abstract_arguments(examples)
        per_trial, shared = arguments[0]
        scratch = scratch_bytes(self._step.train_step.compiled(*arguments))
        return bytes_in(shared), (bytes_in(per_trial) + scratch) / len(self.steps)


def make_pack(
    steps: Sequence[StageStep], states: Sequence[State], examples: DeviceExamples, shares_batches: bool
) -> Pack:
    """The pack that suits the runs and the hardware. `examples` is any of their batches."""
    if len(steps) == 1 or (on_cpu() and not shares_batches):
        return SequentialPack(steps, Signature.of(states[0]))
    batch_differs = [not shares_batches] * len(jax.tree.leaves(examples))
    differs = (*differing(states), *batch_differs, *differing_args(steps))
    arguments = Signature.of((states[0], examples, steps[0].args(steps[0].steps.start)))
    return (SplitPack if on_cpu() else VmapPack)(steps, arguments, differs)

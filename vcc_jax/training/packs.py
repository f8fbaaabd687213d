"""A pack holds the states of one or more runs on the devices, and takes their steps together.

A CPU is busy with one run, so it does the common work once and then loops over the runs. An accelerator has
room to spare, and takes all runs in each launch.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.ops.platform import uses_cpu_kernels
from vcc_jax.runtime.devices import bytes_in, scratch_bytes
from vcc_jax.runtime.executables import Signature
from vcc_jax.training import pack_programs
from vcc_jax.training.pack_programs import merged, own_and_common
from vcc_jax.training.sharing import differing, differing_extras
from vcc_jax.training.step import StageStep
from vcc_jax.training.train_step import Metrics, State, StepArgs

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


class OneByOne(Pack):
    """A single run or, on a CPU, runs that have no work in common."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(members)
        self._form = pack_programs.single(self.program, self._layout, joins=not uses_cpu_kernels())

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


class CommonThenOwn(Pack):
    """Runs on a CPU that see the same batches."""

    def __init__(self, members: Sequence[Member], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(members)
        self._cut = pack_programs.cut(self.program, arguments, differs)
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


class AllAtOnce(Pack):
    """Runs on an accelerator. One that has left keeps its lane, which computes on another's inputs unread."""

    def __init__(self, members: Sequence[Member], arguments: Signature, differs: tuple[bool, ...]) -> None:
        super().__init__(members)
        self._form = pack_programs.vectorised(self.program, arguments, differs)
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
        return OneByOne(members)
    steps, states, courses = zip(*members, strict=True)
    differs = (
        *differing(states),
        *[not shares_batches] * len(jax.tree.leaves(examples)),
        *differing_extras(steps, courses),
    )
    arguments = Signature.of((states[0], examples, steps[0].extras(courses[0].start)))
    return (CommonThenOwn if uses_cpu_kernels() else AllAtOnce)(members, arguments, differs)

"""Finds the part of a training step that is the same for all runs of a pack, from the traced step itself.

A value is *own* if it can differ between the runs, and *common* if it cannot. Whatever is computed from an own
value is own, and so is a part of the state that any step would make own.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import Var
from jaxtyping import Array

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.runtime.dataflow import Atom, downstream, part_of, upstream
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train_step import Metrics, State, StepArgs, TrainStep

Leaves = list[Array]


def differing(trees: Sequence[object]) -> tuple[bool, ...]:
    """For each leaf, whether the trees disagree on it."""
    return tuple(
        not all(other is first or np.array_equal(first, other) for other in others)
        for first, *others in zip(*map(jax.tree.leaves, trees), strict=True)
    )


def differing_args(steps: Sequence[StageStep], courses: Sequence[range]) -> tuple[bool, ...]:
    """For each leaf of the extras, whether it differs at any step. `courses` are the steps that each run takes."""
    first = [step.extras(course.start) for step, course in zip(steps, courses, strict=True)]
    numbers = np.zeros(len(jax.tree.leaves(first[0].numbers)), bool)
    for together in itertools.zip_longest(*courses):
        running = [(step, done) for step, done in zip(steps, together, strict=True) if done is not None]
        values = np.array([jax.tree.leaves(step.plan.numbers(step.stage, done)) for step, done in running])
        numbers |= (values != values[0]).any(0)
    return (*numbers.tolist(), *differing(first)[len(numbers) :])  # The numbers are the extras' first field.


class SharedSubgraph:
    """`differs` has a flag for each leaf of the step's three arguments, as they are at the first step."""

    def __init__(
        self, program: TrainStep, arguments: tuple[State, DeviceExamples, StepArgs], differs: Sequence[bool]
    ) -> None:
        state, examples, extras = arguments
        self._trace(dataclasses.replace(program, keeps_parts_apart=True), state, examples, extras)
        step, size = self._traced.jaxpr, len(jax.tree.leaves(state))
        self._old, self._given = step.invars[:size], step.invars[size:]
        self._new, self._metrics = step.outvars[:size], step.outvars[size:]
        self._pixels = self._given[: len(jax.tree.leaves(examples))]

        self._own = downstream(step, itertools.compress(step.invars, differs))
        while turned := [old for old, new in self._pairs() if self._is_own(new) and old not in self._own]:
            self._own = downstream(step, [*self._own, *turned])
        self.is_own = [old in self._own for old in self._old]  # For each leaf of the state.

    def _trace(self, program: TrainStep, *arguments: object) -> None:
        def capture(*of_one_device: object) -> None:
            traced, shapes = jax.make_jaxpr(program.train_step, return_shape=True)(*of_one_device)
            self._traced, self._metrics_tree = traced, jax.tree.structure(shapes[1])

        jax.eval_shape(program.devices.pmap(capture), *arguments)

    def _pairs(self) -> list[tuple[Var, Atom]]:
        return list(zip(self._old, self._new, strict=True))

    def _is_own(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self._own

    def _of_state(self, atoms: Sequence[Atom], own: bool) -> list[Atom]:
        return [atom for atom, is_own in zip(atoms, self.is_own, strict=True) if is_own == own]

    def _handed_on(self) -> list[Var]:
        """The common values that the own part reads, such as an augmented batch or an attention map."""
        step = self._traced.jaxpr
        # What follows from the extras alone is a few numbers, and is cheaper to work out again.
        costly = downstream(step, [*self._old, *self._pixels]) - self._own
        results = [*self._of_state(self._new, own=True), *self._metrics]
        needed = upstream(step, results, given=costly, prints=True) & costly
        needed -= {
            *self._given,
            *(atom for atom in self._of_state(self._new, own=False) if isinstance(atom, Var)),
        }
        in_order = itertools.chain(step.invars, *(equation.outvars for equation in step.eqns))
        return [value for value in in_order if value in needed]

    def common_part(self) -> Callable[[Leaves, DeviceExamples, StepArgs], tuple[Leaves, Leaves]]:
        """From the common state to its successor, and what the own part needs."""
        new = self._of_state(self._new, own=False)
        inputs = [*self._of_state(self._old, own=False), *self._given]
        compute = part_of(self._traced, inputs, [*new, *self._handed_on()])

        def common_part(common: Leaves, examples: DeviceExamples, extras: StepArgs) -> tuple[Leaves, Leaves]:
            results = compute(jax.tree.leaves((common, examples, extras)))
            return results[: len(new)], results[len(new) :]

        return common_part

    def own_part(self) -> Callable[..., tuple[Leaves, Metrics]]:
        """From a run's own state to its successor and metrics. It follows the common part."""
        new = self._of_state(self._new, own=True)
        inputs = [
            *self._of_state(self._old, own=True),
            *self._handed_on(),
            *self._given,
            *self._of_state(self._new, own=False),
        ]
        compute = part_of(self._traced, inputs, [*new, *self._metrics], prints=True)

        def own_part(
            own: Leaves, on_device: tuple[Leaves, DeviceExamples], replicated: tuple[StepArgs, Leaves]
        ) -> tuple[Leaves, Metrics]:
            results = compute(jax.tree.leaves((own, on_device, replicated)))
            return results[: len(new)], jax.tree.unflatten(self._metrics_tree, results[len(new) :])

        return own_part

    def whole(self) -> Callable[[Leaves, Leaves], tuple[Leaves, Metrics]]:
        """The step, from the leaves of the state and those of the other arguments."""
        compute = part_of(self._traced, self._traced.jaxpr.invars, self._traced.jaxpr.outvars, prints=True)

        def whole(state: Leaves, given: Leaves) -> tuple[Leaves, Metrics]:
            results = compute([*state, *given])
            return results[: len(state)], jax.tree.unflatten(self._metrics_tree, results[len(state) :])

        return whole

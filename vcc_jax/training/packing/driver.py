"""`train_many`: the loop for several runs at once. Each takes the steps that `train` would take for it alone."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict

from vcc_jax.configuration.schema import Config, Role
from vcc_jax.errors import UserError
from vcc_jax.layers.context import is_below
from vcc_jax.records.dataset import Data
from vcc_jax.runtime import hosts
from vcc_jax.runtime.compilation import reusing_traces
from vcc_jax.runtime.devices import room_on, select_devices
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.choice import task_type
from vcc_jax.training.data import batches_key, settings_without
from vcc_jax.training.logs import Progress
from vcc_jax.training.packing.packs import Batches, make_pack
from vcc_jax.training.packing.shared_subgraph import differing
from vcc_jax.training.schedule import schedule_without_data
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train import RunInputs, open_run
from vcc_jax.training.train_step import State
from vcc_jax.training.trainer import RunSpec, StopSignals, Trainer

log = logging.getLogger(__name__)


class PackKey(NamedTuple):
    """Three keys, from the most shared work to the least. Runs that agree in one also agree in those after it."""

    updates: (
        Hashable  # The runs differ only in the model's numbers and the terms, so parts may stay the same.
    )
    batches: Hashable  # They see the same batches.
    step: Hashable  # They share a compiled step.

    @classmethod
    def of(cls, config: Config, saved_step: int) -> "PackKey":
        task, schedule = task_type(config.data), schedule_without_data(config)
        method = Method.from_config(config, max(2, len(config.data.label_columns)), task=task)
        with method.numerics():
            steps = [StageStep.for_tracing(method, schedule, stage) for stage in schedule.stages()]
        programs = [(step.program, step.slots.shape, jax.tree.structure(step.args(0))) for step in steps]
        # A logger of the user's is one object, which could not tell the runs' lines apart.
        own_logger = not all(isinstance(logger, str) for logger in config.train.loggers)
        step = (
            *programs,
            repr(dataclasses.replace(config.data, fold=None)),
            object() if own_logger else None,
        )
        batches = step, batches_key(config), saved_step
        return cls((batches, settings_without(config, Role.MODEL)), batches, step)


MAX_PACK = 256


def check_pack(asked: int | None) -> None:
    if asked is not None and not 1 <= asked <= MAX_PACK:
        raise UserError(f"--pack must be from 1 to {MAX_PACK}.")


def train_many(
    specs: Sequence[RunSpec], data: Data, devices: int | None = None
) -> Generator[tuple[RunSpec, Exception | None], None, None]:
    """Trains or resumes runs, in one step where they can share it. Close it if you leave it early.

    It yields each run once that is saved and unlocked, with any error of its own. An error of all is raised.
    """
    chosen, inputs = select_devices(devices), RunInputs(data)
    with reusing_traces(), contextlib.ExitStack() as everything:
        stacks = {spec: everything.enter_context(contextlib.ExitStack()) for spec in specs}

        def closed(spec: RunSpec, error: Exception | None) -> tuple[RunSpec, Exception | None]:
            try:
                stacks[spec].close()
            except Exception as failed_save:
                return spec, failed_save
            return spec, error

        waiting = []
        for spec in specs:
            try:
                trainer = open_run(spec, inputs, chosen, stacks[spec])
            except Exception as error:
                yield closed(spec, error)
                continue
            if trainer:
                waiting.append(trainer)
            else:
                yield closed(spec, None)
        del inputs  # It holds the starting weights.

        signals, most = everything.enter_context(StopSignals()), len(waiting)
        while waiting:
            signals.raise_if_received(waiting[0].saver.saved_step)
            steps = {trainer: trainer.next_stage() for trainer in waiting}
            alike = [trainer for trainer in waiting if steps[trainer].can_pack_with(steps[waiting[0]])][:most]
            with waiting[0].method.numerics(), contextlib.ExitStack() as stack:
                stage = _PackedStage(alike, [steps[trainer] for trainer in alike], stack)
                if (fitting := stage.runs_that_fit()) < len(alike):
                    most = fitting
                    log.info(f"The memory has room for {most} of these trials at a time.")
                else:
                    for trainer, failure in stage.train(signals):
                        waiting.remove(trainer)
                        yield closed(trainer.spec, failure)
            del stage  # The next pack needs its memory.
    hosts.wait_for_all()  # Until the writer has saved.


class _PackedStage:
    """Runs that share a compiled step, on their way to the ends of their stages. `stack` closes their batches."""

    def __init__(self, trainers: list[Trainer], steps: list[StageStep], stack: contextlib.ExitStack) -> None:
        self._trainers, self._steps = trainers, steps
        self._running = list(range(len(trainers)))  # The lanes.
        self._progress = stack.enter_context(Progress(max(steps, key=lambda step: len(step.steps))))
        self._states = [trainer.start_stage(step) for trainer, step in zip(trainers, steps, strict=True)]
        # Each lane reads the batches of the first lane that sees the same ones.
        self._leaders = [
            next(other for other in self._running if other == lane or self._see_same_batches(lane, other))
            for lane in self._running
        ]
        self._streams = {}
        for leader in set(self._leaders):
            longest = max(
                (steps[lane].steps for lane in self._running if self._leaders[lane] == leader), key=len
            )
            batches = trainers[leader].batches(longest, self._states[leader].variables)
            self._streams[leader] = stack.enter_context(batches)
        self._first = next(self._batches())
        self._pack = make_pack(steps, self._states, self._first[0], shares_batches=len(self._streams) == 1)

    def _see_same_batches(self, *lanes: int) -> bool:
        first, second = (self._steps[lane] for lane in lanes)
        if first.steps.start != second.steps.start:
            return False
        if batches_key(first.schedule.config) != batches_key(second.schedule.config):
            return False
        # Batches may hold the cached features of frozen parts, which must then be the same too.
        if not first.stage.freeze or first.program.augmentations:
            return True
        return not any(differing([_frozen(self._steps[lane], self._states[lane]) for lane in lanes]))

    def _batches(self) -> Iterator[Batches]:
        while self._running:
            leaders = {self._leaders[lane] for lane in self._running}
            loaded = {leader: next(self._streams[leader]) for leader in leaders}
            yield {lane: loaded[self._leaders[lane]] for lane in self._running}

    def runs_that_fit(self) -> int:
        """How many runs the memory has room for. One is always tried."""
        if len(self._trainers) == 1:
            return 1
        room = room_on(list(self._pack.devices.local_mesh.devices))
        return max(1, self._pack.runs_that_fit(self._first[0], room))

    def train(self, signals: StopSignals) -> Iterator[tuple[Trainer, Exception | None]]:
        """Yields the runs that finish or fail. The others are left at the end of their stage, or at a signal."""
        self._describe()
        self._pack.place(self._states)
        del self._states
        every_batch = itertools.chain([self._first], self._batches())
        for offset, batches in enumerate(self._progress.speed.timed(every_batch)):
            reports = self._pack.advance(batches, offset)
            self._progress.advance(reports[self._running[-1]])
            taken = {lane: self._steps[lane].steps[offset] + 1 for lane in self._running}
            at_pause = any(any(self._trainers[lane].due_after(step)) for lane, step in taken.items())
            is_stopping = bool(signals.agreed(at_pause))
            for lane, step in taken.items():
                trainer, get_state, failure = (
                    self._trainers[lane],
                    functools.partial(self._pack.state, lane),
                    None,
                )
                try:
                    trainer.after_step(step, reports[lane], get_state, self._progress, is_stopping)
                except Exception as error:
                    failure = error
                if failure or trainer.is_finished or is_stopping or step == self._steps[lane].stage.stop:
                    self._running.remove(lane)
                if failure or trainer.is_finished:
                    yield trainer, failure

    def _describe(self) -> None:
        if len(self._trainers) == 1:
            return
        sharing = "share their batches" if len(self._streams) == 1 else "load their own batches"
        # A few parameters that no gradient reaches are always shared, and not worth a word.
        if self._pack.shared_fraction > 0.1:
            sharing += f", and {self._pack.shared_fraction:.0%} of their parameters are common"
        log.info(f"{len(self._trainers)} trials train as a pack. They {sharing}.")


def _frozen(step: StageStep, state: State) -> object:
    """All that a run's cached features depend on besides the data."""
    variables = sorted(flatten_dict(state.variables).items())
    return [array for path, array in variables if is_below(path[1:], step.stage.freeze)], step.model_numbers

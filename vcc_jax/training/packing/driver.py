"""`train_many`: the loop for several runs at once. Each takes the steps that `train` would take for it alone."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from flax.traverse_util import flatten_dict

from vcc_jax.batches.batch import Outputs
from vcc_jax.batches.examples import DeviceExamples, bytes_in
from vcc_jax.batches.loader import Batches
from vcc_jax.configuration.schema import Config, Role
from vcc_jax.errors import UserError
from vcc_jax.layers.context import is_below
from vcc_jax.ops.platform import on_cpu
from vcc_jax.records.dataset import Data
from vcc_jax.runtime import hosts
from vcc_jax.runtime.compilation import Signature, reusing_traces
from vcc_jax.runtime.devices import room_on, select_devices
from vcc_jax.runtime.forward import HostOutputs
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.choice import task_type
from vcc_jax.training.data import batches_key, settings_without
from vcc_jax.training.logs import Progress
from vcc_jax.training.packing.packs import LaneBatches, Pack, SequentialPack, SplitPack
from vcc_jax.training.packing.shared_subgraph import differing, differing_args
from vcc_jax.training.packing.vmap_pack import VmapPack
from vcc_jax.training.schedule import schedule_without_data
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.train import RunInputs, open_run
from vcc_jax.training.train_step import State, StepReport
from vcc_jax.training.trainer import RunSpec, StopSignals, Trainer
from vcc_jax.training.validation import ValidationSet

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
            repr(dataclasses.replace(config.data, fold=None, test_fold=None)),
            object() if own_logger else None,
        )
        batches = step, batches_key(config), saved_step
        return cls((batches, settings_without(config, Role.MODEL)), batches, step)


MAX_PACK = 256


def check_pack(asked: int | None) -> None:
    if asked is not None and not 1 <= asked <= MAX_PACK:
        raise UserError(f"--pack must be from 1 to {MAX_PACK}.")


def train_many(
    specs: Sequence[RunSpec], data: Data | RunInputs, devices: int | None = None
) -> Generator[tuple[RunSpec, Exception | None], None, None]:
    """Trains or resumes runs, in one step where they can share it. Close it if you leave it early.

    It yields each run once that is saved and unlocked, with any error of its own. An error of all is raised.
    """
    chosen, inputs = select_devices(devices), data if isinstance(data, RunInputs) else RunInputs(data)
    with reusing_traces(), contextlib.ExitStack() as everything:
        stacks = {spec: everything.enter_context(contextlib.ExitStack()) for spec in specs}

        def closed(spec: RunSpec, error: Exception | None) -> tuple[RunSpec, Exception | None]:
            try:
                stacks[spec].__exit__(
                    type(error) if error else None, error, None
                )  # Loggers report the error.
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
        del inputs, data  # It holds the starting weights.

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


def make_pack(
    steps: Sequence[StageStep],
    states: Sequence[State],
    examples: DeviceExamples,
    shares_batches: bool,
    most: int = 1,
) -> Pack:
    """The pack that suits the runs and the hardware. `examples` are the batches of any call of up to `most` steps."""
    if len(steps) == 1 or (on_cpu() and not shares_batches):
        return SequentialPack(steps, Signature.of(states[0]), most)
    if most > 1:
        examples = jax.eval_shape(lambda batches: jax.tree.map(lambda array: array[:, 0], batches), examples)
    batch_differs = [not shares_batches] * len(jax.tree.leaves(examples))
    differs = (*differing(states), *batch_differs, *differing_args(steps))
    arguments = Signature.of((states[0], examples, steps[0].args(steps[0].steps.start)))
    return SplitPack(steps, arguments, differs) if on_cpu() else VmapPack(steps, arguments, differs, most)


class _PackedStage:
    """Runs that share a compiled step, on their way to the ends of their stages. `stack` closes their batches."""

    def __init__(self, trainers: list[Trainer], steps: list[StageStep], stack: contextlib.ExitStack) -> None:
        self._trainers, self._steps = trainers, steps
        self._running = list(range(len(trainers)))  # The lanes.
        self._progress = stack.enter_context(Progress(max(steps, key=lambda step: len(step.steps))))
        self._states = [trainer.start_stage(step) for trainer, step in zip(trainers, steps, strict=True)]
        self._leaders = self._firsts(self._see_same_batches)  # Each lane reads its leader's batches.
        self._streams: dict[int, Batches] = {}
        for leader in set(self._leaders):
            longest = max(
                (steps[lane].steps for lane in self._running if self._leaders[lane] == leader), key=len
            )
            self._streams[leader] = stack.enter_context(
                trainers[leader].batches(longest, self._states[leader].variables)
            )
        self._most = min(stream.most_steps for stream in self._streams.values())
        self._first = self._batches(range(1))
        self._pack = make_pack(steps, self._states, self._first[0], len(self._streams) == 1, self._most)
        self._pack.compile_ahead(self._first[0])
        self._prepare_validation()

    def _firsts(self, are_alike: Callable[[int, int], bool]) -> list[int]:
        """For each lane, the first one that is like it."""
        firsts: list[int] = []
        for lane in self._running:
            firsts.append(next((first for first in dict.fromkeys(firsts) if are_alike(lane, first)), lane))
        return firsts

    def _prepare_validation(self) -> None:
        """Runs with the same validation cases share them. If all do, the pack may predict for all at once."""
        firsts, trainers = self._firsts(self._see_same_validation), self._trainers
        self._validation_sets = {
            first: ValidationSet(trainers[first].data, self._steps[first], self._states[first].variables)
            for first in set(firsts)
        }
        for trainer, first in zip(trainers, firsts, strict=True):
            trainer.validation_set = self._validation_sets[first]
        self._forward_all: Callable[..., Outputs] | None = None
        if len(self._validation_sets) == 1:
            forwards = [trainer.validator.forward for trainer in trainers]
            self._forward_all = self._pack.validation(forwards, trainers[0].validation_set.batch_shapes)
        if not self._forward_all:
            trainers[0].validator.compile_ahead(trainers[0].validation_set)

    def _see_same_validation(self, *lanes: int) -> bool:
        first, second = (self._trainers[lane].data for lane in lanes)
        return first.dataset is second.dataset and self._have_same_features(*lanes)

    def _have_same_features(self, *lanes: int) -> bool:
        if not self._steps[lanes[0]].stage.freeze:
            return True
        return not any(differing([_frozen(self._steps[lane], self._states[lane]) for lane in lanes]))

    def _see_same_batches(self, *lanes: int) -> bool:
        first, second = (self._steps[lane] for lane in lanes)
        if first.steps.start != second.steps.start:
            return False
        if batches_key(first.schedule.config) != batches_key(second.schedule.config):
            return False
        # Augmented batches hold no cached features.
        return bool(first.program.augmentations) or self._have_same_features(*lanes)

    def _steps_at(self, lane: int, offsets: range) -> range:
        start = self._steps[lane].steps.start
        return range(start + offsets.start, start + offsets.stop)

    def _batches(self, offsets: range) -> LaneBatches:
        leaders = {self._leaders[lane] for lane in self._running}
        loaded = {
            leader: self._streams[leader].take(self._steps_at(leader, offsets), self._most)
            for leader in leaders
        }
        return {lane: loaded[self._leaders[lane]] for lane in self._running}

    def runs_that_fit(self) -> int:
        """How many runs the memory has room for. One is always tried."""
        if len(self._trainers) == 1:
            return 1
        room = room_on(list(self._pack.devices.local_mesh.devices))
        # Of data that grows with the runs, the first copy is a fixed cost.
        copies = [cases.held_bytes for cases in self._validation_sets.values()]
        further = sum(copies[1:]) + (len(self._streams) - 1) * bytes_in(self._first[0])
        return max(
            1, self._pack.runs_that_fit(self._first[0], room - copies[0], further / (len(self._trainers) - 1))
        )

    def train(self, signals: StopSignals) -> Iterator[tuple[Trainer, Exception | None]]:
        """Yields the runs that finish or fail. The others are left at the end of their stage, or at a signal."""
        self._describe()
        self._pack.place(self._states)
        offsets, batches = range(1), self._first
        del self._states, self._first
        while True:
            reports = self._pack.advance(batches, offsets)
            self._progress.advance(reports[self._running[-1]], len(offsets))
            # All runs start their saves before the first is waited for.
            yield from list(self._after_steps(offsets, reports, signals))
            if not self._running:
                return
            most, done = self._progress.steps_for_call(self._most), offsets.stop
            calls = (
                self._trainers[lane].next_steps(self._steps[lane].steps[done], most) for lane in self._running
            )
            offsets = range(done, done + min(map(len, calls)))
            batches = self._progress.speed.wait_for(self._batches, offsets)

    def _after_steps(
        self, offsets: range, reports: dict[int, StepReport], signals: StopSignals
    ) -> Iterator[tuple[Trainer, Exception | None]]:
        taken = {lane: self._steps_at(lane, offsets) for lane in self._running}
        at_pause = any(any(self._trainers[lane].due_after(steps.stop)) for lane, steps in taken.items())
        is_stopping = bool(signals.agreed(at_pause))
        predict_all = functools.cache(self._trainers[0].validation_set.predict)

        def predict(lane: int) -> HostOutputs:
            assert self._forward_all is not None
            return jax.tree.map(lambda lanes: lanes[lane], predict_all(self._forward_all, lanes=True))

        for lane, steps in taken.items():
            trainer, get_state, failure = (
                self._trainers[lane],
                functools.partial(self._pack.state, lane),
                None,
            )
            try:
                own = functools.partial(predict, lane) if self._forward_all else None
                trainer.after_steps(steps, reports[lane], get_state, self._progress, is_stopping, own)
            except Exception as error:
                failure = error
            if failure or trainer.is_finished or is_stopping or steps.stop == self._steps[lane].stage.stop:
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

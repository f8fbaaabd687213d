"""The training loop, for one run or a pack. It queues steps, and lets each run pause when it is due to."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import jax

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.errors import Interrupted
from vcc_jax.runtime import hosts
from vcc_jax.runtime.devices import room_on
from vcc_jax.training.logs import Progress
from vcc_jax.training.packing.keys import sees_same_batches
from vcc_jax.training.packing.packs import Member, Pack, make_pack
from vcc_jax.training.stage_step import StageStep
from vcc_jax.training.trainer import Trainer, deferred_signals

log = logging.getLogger(__name__)

# Called once for each run that ends, with None or with the error that is its alone.
OnEnd = Callable[[Trainer, Exception | None], None]


class _TooLarge(Exception):
    def __init__(self, fitting: int) -> None:
        self.fitting = fitting


def train_together(trainees: Sequence[Trainer], on_end: OnEnd) -> None:
    """Each takes the steps that it would take alone. What goes wrong with all of them is raised."""
    waiting, most = list(trainees), len(trainees)

    def end(trainee: Trainer, error: Exception | None) -> None:
        waiting.remove(trainee)
        on_end(trainee, error)

    with deferred_signals() as signals:
        while waiting:
            steps = {trainee: trainee.next_step() for trainee in waiting}
            alike = [
                (trainee, step) for trainee, step in steps.items() if step.can_pack_with(steps[waiting[0]])
            ]
            try:
                with waiting[0].method.numerics():
                    _Stage(dict(alike[:most]), end, signals).train()
            except _TooLarge as refusal:
                most = refusal.fitting
                log.info(f"The memory has room for {most} of these trials at a time.")
                continue
            if waiting and (signal := hosts.largest(max(signals, default=0))):
                step = waiting[0].saver.saved_step
                raise Interrupted(f"Stopped and saved at step {step}. The same command resumes.", signal)


class _Stage:
    """Takes runs that share a compiled step to the ends of their stages, or to a signal."""

    def __init__(self, steps: dict[Trainer, StageStep], end: OnEnd, signals: list[int]) -> None:
        self._trainees, self._steps = list(steps), list(steps.values())
        self._end, self._signals = end, signals
        self._courses = [range(one.saver.saved_step, step.stage.stop) for one, step in steps.items()]
        self._running = list(range(len(steps)))  # The lanes.

    def train(self) -> None:
        first = self._trainees[0]
        name, longest = self._steps[0].stage.name, max(self._courses, key=len)
        progress = Progress(name, longest, first.plan, first.saver.criterion.name, len(self._trainees))
        with contextlib.ExitStack() as stack:
            pack, streams = self._start(stack)
            stack.enter_context(progress)
            for offset, batches in enumerate(progress.speed.timed(streams)):
                results = pack.advance(batches, offset)
                if offset == 0:
                    self._steps[0].warn_of_idle_terms()
                for lane, result in results.items():
                    self._trainees[lane].metrics.queue(self._courses[lane][offset] + 1, result)
                progress.advance(result.metrics["loss"])
                self._pause(pack, offset, progress)

    def _start(self, stack: contextlib.ExitStack) -> tuple[Pack, Iterator[dict[int, DeviceExamples]]]:
        members = [one.as_member(step) for one, step in zip(self._trainees, self._steps, strict=True)]
        leaders = self._leaders(members)
        streams = {}
        for leader in set(leaders):
            steps = max(
                (own.steps for own, to in zip(members, leaders, strict=True) if to == leader), key=len
            )
            step, state, _ = members[leader]
            streams[leader] = stack.enter_context(
                self._trainees[leader].prepared.batches(step, steps, state.variables)
            )

        def each_steps_batches() -> Iterator[dict[int, DeviceExamples]]:
            while self._running:
                loaded = {
                    leader: next(streams[leader]) for leader in {leaders[lane] for lane in self._running}
                }
                yield {lane: loaded[leaders[lane]] for lane in self._running}

        batches = each_steps_batches()
        first = next(batches)
        pack = make_pack(members, first[0], shares_batches=len(streams) == 1)
        if len(members) > 1:
            self._require_room(pack, first[0])
            # A few parameters that no gradient reaches are always common, and not worth a word.
            shared = (
                f", and {pack.common_share:.0%} of their parameters are common"
                if pack.common_share > 0.1
                else ""
            )
            loading = "share their batches" if len(streams) == 1 else "load their own batches"
            log.info(f"{len(members)} trials train as a pack. They {loading}{shared}.")
        return pack, itertools.chain([first], batches)

    def _leaders(self, members: Sequence[Member]) -> list[int]:
        """For each lane, the first one that sees the same batches."""
        lanes = range(len(members))
        return [
            next(
                other for other in lanes if other == lane or sees_same_batches(members[lane], members[other])
            )
            for lane in lanes
        ]

    def _require_room(self, pack: Pack, examples: DeviceExamples) -> None:
        room = room_on([pack.devices.all[place] for place in pack.devices.local])
        if (fitting := pack.runs_that_fit(examples, room)) < len(self._trainees):
            raise _TooLarge(max(1, fitting))

    def _agreed_signal(self, is_due: bool) -> int:
        """All processes must stop at the same step, so they ask each other only where all wait anyway."""
        if is_due or jax.process_count() == 1:
            return hosts.largest(max(self._signals, default=0))
        return 0

    def _pause(self, pack: Pack, offset: int, progress: Progress) -> None:
        taken = {lane: self._courses[lane][offset] + 1 for lane in self._running}
        dues = {
            lane: self._trainees[lane].plan.due_after(self._steps[lane].stage, taken[lane]) for lane in taken
        }
        is_stopping = bool(self._agreed_signal(any(map(any, dues.values()))))
        pausing = [lane for lane, due in dues.items() if any(due) or is_stopping]
        if not pausing:
            return
        speeds = progress.rates()  # Before validation, whose time is not training's.
        for lane in pausing:
            trainee, stage, step = self._trainees[lane], self._steps[lane].stage, taken[lane]
            state = functools.cache(functools.partial(pack.state, lane))
            try:
                line = trainee.pause(state, stage, step, dues[lane], speeds, is_stopping)
            except Exception as error:
                self._running.remove(lane)
                self._end(trainee, trainee.explained(error))
                continue
            if line and lane == pausing[0]:
                progress.show(step, line)
            if trainee.is_finished or step == stage.stop or is_stopping:
                self._running.remove(lane)
            if trainee.is_finished:
                self._end(trainee, None)
        progress.speed.restart()

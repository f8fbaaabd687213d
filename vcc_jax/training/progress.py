"""The progress bar, and the speeds that go into the log."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Self, TypeVar

import jax
from tqdm import tqdm

from vcc_jax.runtime import hosts
from vcc_jax.training.schedule import Schedule

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

LINE_EVERY_S = 20  # Where stderr is a file, a line now and then stands in for the bar.


class Speedometer:
    """Counts the steps, and the time spent waiting for batches, since it was last restarted."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self._since, self._waited, self._steps = time.perf_counter(), 0.0, 0

    def count_step(self) -> None:
        self._steps += 1

    def timed(self, batches: Iterator[Loaded]) -> Iterator[Loaded]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def rates(self) -> dict[str, float]:
        """Call it once the queued steps have finished."""
        if not self._steps:
            return {}
        seconds, images = time.perf_counter() - self._since, self._steps * self._batch_size
        return {"images_per_second": images / seconds, "data_wait_share": self._waited / seconds}


class Progress:
    """The first step includes compilation, so speeds and the time left are measured without it."""

    def __init__(self, name: str, steps: range, plan: Schedule, score: str, runs: int = 1) -> None:
        self._watched = ("loss", f"validation/{score}") if runs == 1 else ()
        self.speed = Speedometer(plan.config.train.batch_size)
        self._name, self._steps, self._total = name, steps, max(plan.steps, steps.stop)
        self._bar: tqdm | None = None
        self._previous: jax.Array | None = None
        self._shown: dict[str, str] = {}
        self._started = self._last_line = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, result: jax.Array) -> None:
        """Counts a step that was just queued."""
        previous, self._previous = self._previous, result
        if self._bar is None:
            result.block_until_ready()
            self._open_bar()
            return
        # A CPU's steps are slow. With only one queued ahead, Ctrl-C need not wait for many.
        if jax.default_backend() == "cpu":
            jax.block_until_ready(previous)
        self.speed.count_step()
        self._bar.update()

    def rates(self) -> dict[str, float]:
        jax.block_until_ready(self._previous)
        return self.speed.rates()

    def _open_bar(self) -> None:
        log.info(f"The first step took {time.perf_counter() - self._started:.0f} s.")
        self._bar = tqdm(
            desc=self._name,
            total=self._total,
            initial=self._steps.start + 1,
            unit="step",
            disable=None if hosts.is_writer() else True,  # None shows it only on a terminal.
            smoothing=0.02,
        )
        self._started = time.perf_counter()
        self.speed.restart()

    def show(self, step: int, line: Mapping[str, float | None]) -> None:
        assert self._bar is not None, "a step has been taken"
        for name in self._watched:
            if line.get(name) is not None:
                self._shown[name] = f"{line[name]:.3f}"
        self._bar.set_postfix(self._shown, refresh=False)
        now, taken = time.perf_counter(), step - self._steps.start - 1
        is_time_for_a_line = now - self._last_line > LINE_EVERY_S or step == self._steps.stop
        if self._bar.disable and taken and is_time_for_a_line:
            left = tqdm.format_interval((now - self._started) / taken * (self._total - step))
            values = ", ".join(f"{name} {value}" for name, value in self._shown.items())
            log.info(f"Step {step} of {self._total}, {left} left" + (f": {values}" if values else "."))
            self._last_line = now

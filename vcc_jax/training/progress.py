"""The progress bar, and the speeds that go into the log."""

import logging
import time
from collections.abc import Iterator
from typing import Any, Self

import jax
from tqdm import tqdm

from vcc_jax.runtime import hosts
from vcc_jax.training.plan import Plan

log = logging.getLogger(__name__)

LINE_EVERY_S = 20  # Where stderr is a file, a line now and then stands in for the bar.


class Progress:
    """The first step includes compilation, so speeds and the time left are measured without it."""

    def __init__(self, name: str, steps: range, plan: Plan) -> None:
        self._name, self._steps, self._plan = name, steps, plan
        self._bar: Any = None
        self._previous: jax.Array | None = None
        self._shown: dict[str, str] = {}
        self._started = self._last_line = time.perf_counter()
        self.restart_clock()

    def __enter__(self) -> Self:
        log.info("Compiling the training step. Later runs of this model reuse the result.")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def restart_clock(self) -> None:
        self._since, self._waited, self._taken = time.perf_counter(), 0.0, 0

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            asked = time.perf_counter()
            if (batch := next(batches, None)) is None:
                return
            self._waited += time.perf_counter() - asked
            yield batch

    def advance(self, result: jax.Array) -> None:
        """Counts a step that was just queued."""
        if self._bar is None:
            result.block_until_ready()
            log.info(f"The first step took {time.perf_counter() - self._started:.0f} s.")
            hidden = None if hosts.is_writer() else True
            first = self._steps.start + 1
            self._bar = tqdm(
                desc=self._name,
                total=self._plan.steps,
                initial=first,
                unit="step",
                disable=hidden,
                smoothing=0.02,
            )
            self._started = time.perf_counter()
            self.restart_clock()
            return
        # A CPU's steps are slow. With only one queued ahead, Ctrl-C need not wait for many.
        if self._previous is not None and jax.default_backend() == "cpu":
            self._previous.block_until_ready()
        self._previous, self._taken = result, self._taken + 1
        self._bar.update()

    def rates(self) -> dict[str, float]:
        """Since the clock was restarted. Call it once the queued steps have finished."""
        if not self._taken:
            return {}
        seconds = time.perf_counter() - self._since
        images = self._taken * self._plan.config.train.batch_size
        return {"images_per_second": images / seconds, "data_wait_share": self._waited / seconds}

    def show(self, step: int, line: dict[str, Any]) -> None:
        self._shown |= {
            name: f"{line[name]:.3f}" for name in ("loss", "validation/auc") if line.get(name) is not None
        }
        self._bar.set_postfix(self._shown, refresh=False)
        now, taken = time.perf_counter(), step - self._steps.start - 1
        if self._bar.disable and taken and (now - self._last_line > LINE_EVERY_S or step == self._steps.stop):
            left = tqdm.format_interval((now - self._started) / taken * (self._plan.steps - step))
            values = ", ".join(f"{name} {value}" for name, value in self._shown.items())
            log.info(f"Step {step} of {self._plan.steps}, {left} left: {values}")
            self._last_line = now

"""The steps' metrics, from the devices to metrics.jsonl and the loggers."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence

import jax

from vcc_jax.errors import TrainingError, UserError, machine_fault
from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoint_metadata import RunningMeans
from vcc_jax.training.loggers.registry import Logger, Settings, make_loggers, numbers_in
from vcc_jax.training.packs import Result

log = logging.getLogger(__name__)

Line = Mapping[str, float | None]


def _first_non_finite(metrics: dict[str, float]) -> str | None:
    """A term if one is to blame, else the total or the gradient."""
    terms = [name for name in metrics if name.startswith("loss/")]
    return next((name for name in [*terms, "loss", *metrics] if not math.isfinite(metrics[name])), None)


class StepMetrics:
    """They stay on the devices until the loop pauses, so that no step waits for the host."""

    def __init__(self, unlogged: RunningMeans) -> None:
        self.unlogged = unlogged
        self._queued: dict[int, Result] = {}

    def queue(self, step: int, result: Result) -> None:
        self._queued[step] = result

    def fetch(self) -> None:
        """Adds the queued steps to `unlogged`. All their metrics must be finite."""
        fetched = jax.device_get([result.metrics for result in self._queued.values()])
        for (step, result), found in zip(self._queued.items(), fetched, strict=True):
            metrics = {name: float(value[result.lane]) for name, value in found.items()}
            if name := _first_non_finite(metrics):
                raise TrainingError(f"{name} is not finite ({metrics[name]}) at step {step}.")
            self.unlogged.add(metrics)
        self._queued.clear()


class Logs:
    """Opening them forgets what was logged after the step that the run resumes from."""

    def __init__(self, run: Run, resumed_at: int, loggers: Sequence[object], settings: Settings) -> None:
        kept = [line for line in run.metrics() if line["step"] <= resumed_at]
        write_atomically(run.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))
        self._lines = run.metrics_file.open("a", buffering=1)
        self._loggers: list[tuple[str, Logger]] = []
        self._failed: set[str] = set()
        for name, logger in make_loggers(loggers, run):
            try:
                logger.start(settings)
            except Exception as error:
                self.close()
                if machine_fault(error):
                    raise
                raise UserError(f"The logger {name} could not start: {error}") from error
            self._loggers.append((name, logger))

    def write(self, step: int, line: Line) -> None:
        self._lines.write(json.dumps({"step": step, **line}, allow_nan=False) + "\n")
        self._tell(lambda logger: logger.log(step, numbers_in(line)))

    def close(self) -> None:
        self._lines.close()
        self._tell(lambda logger: logger.close())

    def _tell(self, action: Callable[[Logger], None]) -> None:
        """A logger that has lost its server must not cost the run, whose own log is complete."""
        for name, logger in self._loggers:
            try:
                action(logger)
            except Exception as error:
                if name not in self._failed:
                    log.warning(f"Warning: the logger {name} failed, and training goes on: {error!r}")
                self._failed.add(name)

"""The steps' metrics, from the devices to metrics.jsonl and TensorBoard."""

import json
import math
from collections.abc import Mapping

import jax
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from vcc_jax.errors import TrainingError
from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.runtime.notes import RunningMeans
from vcc_jax.training.program import Metrics

Line = Mapping[str, float | None]


def _first_non_finite(metrics: dict[str, float]) -> str | None:
    """A term if one is to blame, else the total or the gradient."""
    terms = [name for name in metrics if name.startswith("loss/")]
    return next((name for name in [*terms, "loss", *metrics] if not math.isfinite(metrics[name])), None)


class StepMetrics:
    """They stay on the devices until the loop pauses, so that no step waits for the host."""

    def __init__(self, unlogged: RunningMeans) -> None:
        self.unlogged = unlogged
        self._queued: dict[int, Metrics] = {}

    def queue(self, step: int, metrics: Metrics) -> None:
        self._queued[step] = metrics

    def fetch(self) -> None:
        """Adds the queued steps to `unlogged`. All their metrics must be finite."""
        for step, found in jax.device_get(self._queued).items():
            metrics = {name: float(value) for name, value in found.items()}
            if name := _first_non_finite(metrics):
                raise TrainingError(f"{name} is not finite ({metrics[name]}) at step {step}.")
            self.unlogged.add(metrics)
        self._queued.clear()


class Logs:
    """Opening them forgets what was logged after the step that the run resumes from."""

    def __init__(self, run: Run, resumed_at: int) -> None:
        kept = [line for line in run.metrics() if line["step"] <= resumed_at]
        write_atomically(run.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))
        self._lines = run.metrics_file.open("a", buffering=1)
        run.events.mkdir(exist_ok=True)
        for old in run.events.glob("events.out.tfevents.*"):
            old.unlink()
        self._events = EventsWriter(str(run.events.absolute() / "events"))
        for line in kept:
            self._plot(line)

    def _plot(self, line: Line) -> None:
        numbers = {name: value for name, value in line.items() if isinstance(value, float)}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._events.write_event(
            Event(step=line["step"], wall_time=line["time"], summary=Summary(value=values))
        )

    def write(self, line: Line) -> None:
        self._lines.write(json.dumps(line, allow_nan=False) + "\n")
        self._plot(line)
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()

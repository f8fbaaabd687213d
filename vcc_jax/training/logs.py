"""metrics.jsonl and TensorBoard."""

import dataclasses
import json
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run


@dataclasses.dataclass
class RunningMeans:
    """The steps' metrics since the last logged line. Checkpoints keep them, so that resuming changes no line."""

    steps: int = 0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(self, metrics: dict[str, float]) -> None:
        self.steps += 1
        self.totals = {name: self.totals.get(name, 0.0) + value for name, value in metrics.items()}

    def take(self) -> dict[str, float]:
        """The means so far. The next ones start from nothing."""
        means = {name: total / self.steps for name, total in self.totals.items()}
        self.steps, self.totals = 0, {}
        return means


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

    def _plot(self, line: dict[str, Any]) -> None:
        numbers = {name: value for name, value in line.items() if isinstance(value, float)}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._events.write_event(
            Event(step=line["step"], wall_time=line["time"], summary=Summary(value=values))
        )

    def write(self, line: dict[str, Any]) -> None:
        self._lines.write(json.dumps(line, allow_nan=False) + "\n")
        self._plot(line)
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()

"""A method's real training step and prediction, on made-up inputs and random weights."""

import functools
import resource
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from vcc_jax.batches.examples import DeviceExamples, blank_summary
from vcc_jax.configuration.schema import Config
from vcc_jax.ops.platform import tracing_for
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Method
from vcc_jax.tasks.choice import task_type
from vcc_jax.training.checks import check_stages
from vcc_jax.training.plan import Plan
from vcc_jax.training.step import Step

# Of the made-up data. Each case is a domain of its own, which sets the width of a domain network.
CLASSES, CASES = 2, 1000


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def process_peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


class Workload:
    """Of a method with several stages, it trains the first. `method` is by default for the made-up data."""

    def __init__(self, config: Config, devices: Devices, method: Method | None = None) -> None:
        self.devices = devices
        task = task_type(config.data)
        classes = len(config.data.label_columns) if task.is_multi_label else CLASSES
        self.method = method or Method.from_config(config, classes, CASES, task)
        plan = Plan(config, CASES, first_steps=10**6)  # So long that every stage has steps.
        check_stages(plan, self.method)
        summary = blank_summary(self.method.canvas, self.method.model.classes)
        with self.method.numerics():
            self.step = Step(self.method, plan, plan.stages()[0], devices, summary)
            self.state = devices.replicate(self.step.fresh_state(self.method.initial_variables(config.seed)))
        self._batch = self._examples(self.step.slots)
        self._forward = Forward(self.method, devices, summary)
        self._prediction_batch = functools.cache(lambda size: self._examples(devices.slots(size)[:, 0]))

    def _examples(self, slots: Int[np.ndarray, "*layout"]) -> DeviceExamples:
        flat = self.method.blank_examples(slots.size)
        examples = jax.tree.map(lambda array: array.reshape(*slots.shape, *array.shape[1:]), flat)
        places = np.maximum(slots, 0)
        labels = (places % self.method.model.classes).astype(np.int32)
        if self.method.task.is_multi_label:
            labels = np.eye(self.method.model.classes, dtype=np.float32)[labels]
        return self.devices.shard(
            examples | {"valid": slots >= 0, "label": labels, "position": places.astype(np.uint32)}
        )

    def train(self, batch: DeviceExamples | None = None) -> Float[Array, ""]:
        """Queues one step, and returns its loss."""
        with self.method.numerics():
            self.state, metrics = self.step(self.state, self._batch if batch is None else batch, 0)
        return metrics["loss"]

    def predict(self, size: int) -> Float[np.ndarray, "b classes"]:
        outputs = self._forward(self.state.variables, self._prediction_batch(size))
        return np.asarray(outputs["probabilities"])

    def lower(self, platform: str) -> jax.stages.Lowered:
        """The training step as it would be compiled for "cuda" or "tpu", whatever hardware is here."""
        arguments = jax.eval_shape(lambda *tree: tree, self.state, self._batch, self.step.extras(0))
        with self.method.numerics(), tracing_for(platform):
            return jax.jit(self.step.function).trace(*arguments).lower(lowering_platforms=(platform,))

    def flops(self) -> float:
        """Of one training step with plain convolutions, over all devices, as XLA counts them."""
        with self.method.numerics(), tracing_for("cuda"):
            lowered = self.step.function.lower(self.state, self._batch, self.step.extras(0))
        cost = lowered.cost_analysis() or lowered.compile().cost_analysis()
        assert cost is not None, "XLA counts the operations of a compiled program"
        microbatches = self.step.slots.shape[1]  # XLA counts the body of their loop once.
        return cost["flops"] * len(self.devices.all) * microbatches

    def step_memory_gb(self) -> float:
        """The training step's arguments and scratch memory on one device, as the compiler laid them out."""
        with self.method.numerics():
            found = self.step.compiled(self.state, self._batch).memory_analysis()
        assert found is not None, "XLA knows the memory of a compiled program"
        sizes = found.argument_size_in_bytes, found.temp_size_in_bytes, found.output_size_in_bytes
        return (sum(sizes) - found.alias_size_in_bytes) / 1e9

    def peak_memory_gb(self) -> float:
        """So far: an accelerator's own, or on a CPU the whole process's."""
        statistics = self.devices.all[self.devices.local[0]].memory_stats()
        return statistics["peak_bytes_in_use"] / 1e9 if statistics else process_peak_gb()

"""Runs a model in prediction mode over any number of examples, on all devices."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.inputs import Arrays
from vcc_jax.runtime.devices import AXIS, Devices
from vcc_jax.runtime.method import Method, Variables

SMALL_OUTPUTS = ("probabilities", "log_probabilities", "heads", "attention", "patch_weights")


@functools.lru_cache(maxsize=8)
def _compiled(method: Method, devices: Devices) -> Any:
    def predict(variables: Variables, examples: Arrays, extras: dict[str, Any]) -> dict[str, Any]:
        outputs = method.with_model(**extras["model"]).predict(variables, examples, extras["summary"])
        kept = {name: outputs[name] for name in (*SMALL_OUTPUTS, "graph_attention") if name in outputs}
        if "windows" in examples:
            kept |= {name: examples[name] for name in ("windows", "patch_valid")}
        return jax.lax.all_gather(kept, AXIS, tiled=True) if len(devices.all) > 1 else kept

    return devices.pmap(predict)


def _in_float64(outputs: dict[str, Any]) -> dict[str, Any]:
    """float32 rounds a probability above 1 - 3e-8 to 1, which would tie confident cases.

    The other classes' small probabilities are not rounded away, so dividing by the sum restores it.
    """

    def normalised(values: np.ndarray) -> np.ndarray:
        return values / values.sum(-1, keepdims=True)

    logs = outputs["log_probabilities"].astype(np.float64)
    widened = {"log_probabilities": logs, "probabilities": normalised(np.exp(logs))}
    if "heads" in outputs:
        widened["heads"] = {
            name: normalised(own.astype(np.float64)) for name, own in outputs["heads"].items()
        }
    return outputs | widened


class Forward:
    """It is called with variables that are replicated on the devices."""

    def __init__(self, method: Method, devices: Devices, summary: Summary | None) -> None:
        self.method, self.devices = method, devices
        static, numbers = method.split_traced()
        self.function = _compiled(static, devices)
        with method.numerics():
            self.extras = devices.replicate(method.cast({"model": numbers, "summary": summary}))

    def __call__(self, variables: Variables, examples: Arrays) -> dict[str, Any]:
        """One sharded batch."""
        with self.method.numerics():
            return self.function(
                {name: variables[name] for name in ("params", "batch_stats")}, examples, self.extras
            )

    def each(
        self,
        variables: Variables,
        load: Callable[[int], Arrays],
        count: int,
        batch_size: int,
        longest: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The outputs of `load(0)` to `load(count - 1)`, one by one, on the host. Probabilities are float64."""
        from vcc_jax.batches.stream import ordered_batches  # Benchmarks use this class without Grain.

        size = math.ceil(batch_size / len(self.devices.all)) * len(self.devices.all)
        slots = self.devices.slots(size)[:, 0]
        with ordered_batches(
            load, count, slots, self.devices.shard, batch_size=size, longest=longest
        ) as batches:
            for index, examples in enumerate(batches):
                outputs = _in_float64(jax.device_get(self(variables, examples)))
                for row in range(min(size, count - index * size)):
                    yield jax.tree.map(functools.partial(np.take, indices=row, axis=0), outputs)

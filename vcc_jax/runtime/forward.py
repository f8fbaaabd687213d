"""Runs a model in prediction mode over any number of examples, on all devices."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from vcc_jax.batches.batch import Outputs, Summary
from vcc_jax.batches.inputs import Arrays
from vcc_jax.runtime.devices import AXIS, Devices
from vcc_jax.runtime.method import Method, Variables

SMALL_OUTPUTS = ("probabilities", "log_probabilities", "heads", "attention", "patch_weights")
BAG_FIELDS = ("windows", "patch_valid")  # They say where each of the "patch_weights" belongs.
USUAL_OUTPUTS = (*SMALL_OUTPUTS, "graph_attention", *BAG_FIELDS)

# `Method.predict`, or a function that adds outputs to it, as Grad-CAM does.
Compute = Callable[[Method, Variables, Arrays, Summary | None], Outputs]


class _Extras(NamedTuple):
    model: dict[str, float]  # The model's traced fields.
    summary: Summary | None


def select_outputs(outputs: Mapping[str, Any], names: Sequence[str]) -> Arrays:
    """Those of the named outputs that exist. The compiler drops the work for all others."""
    return {name: outputs[name] for name in names if name in outputs}


@functools.lru_cache(maxsize=16)
def _compiled(
    method: Method, devices: Devices, compute: Compute, names: tuple[str, ...]
) -> Callable[[Variables, Arrays, _Extras], Arrays]:
    def predict(variables: Variables, examples: Arrays, extras: _Extras) -> Arrays:
        outputs = compute(method.with_model(**extras.model), variables, examples, extras.summary)
        kept = select_outputs({**outputs, **select_outputs(examples, BAG_FIELDS)}, names)
        return jax.lax.all_gather(kept, AXIS, tiled=True) if len(devices.all) > 1 else kept

    return devices.pmap(predict)


def _summing_to_one(values: Float[np.ndarray, "b classes"]) -> Float[np.ndarray, "b classes"]:
    return values / values.sum(-1, keepdims=True)


def _in_float64(outputs: Arrays) -> Arrays:
    """float32 rounds a probability above 1 - 3e-8 to 1, which would tie confident cases.

    The other classes' small probabilities are not rounded away, so dividing by the sum restores it.
    """
    logs = outputs["log_probabilities"].astype(np.float64)
    widened = outputs | {"log_probabilities": logs, "probabilities": _summing_to_one(np.exp(logs))}
    if "heads" in outputs:
        heads = outputs["heads"].items()
        widened["heads"] = {name: _summing_to_one(own.astype(np.float64)) for name, own in heads}
    return widened


class Forward:
    """Gives the outputs of `compute` that are in `names`. Its variables must be replicated on the devices."""

    def __init__(
        self,
        method: Method,
        devices: Devices,
        summary: Summary | None,
        compute: Compute = Method.predict,
        names: Sequence[str] = USUAL_OUTPUTS,
    ) -> None:
        self.method, self.devices = method, devices
        static, numbers = method.split_traced()
        self.function = _compiled(static, devices, compute, tuple(names))
        with method.numerics():
            self.extras = devices.replicate(method.cast(_Extras(numbers, summary)))

    def __call__(self, variables: Variables, examples: Arrays) -> Arrays:
        """One sharded batch."""
        with self.method.numerics():
            return self.function(variables, examples, self.extras)

    def each(
        self,
        variables: Variables,
        load: Callable[[int], Arrays],
        count: int,
        batch_size: int,
        longest: int | None = None,
    ) -> Iterator[Arrays]:
        """The outputs of `load(0)` to `load(count - 1)`, one by one, on the host. Probabilities are float64."""
        from vcc_jax.records.stream import ordered_batches  # Benchmarks use this class without Grain.

        size = math.ceil(batch_size / len(self.devices.all)) * len(self.devices.all)
        slots = self.devices.slots(size)[:, 0]
        stream = ordered_batches(load, count, slots, self.devices.shard, batch_size=size, longest=longest)
        with stream as batches:
            for index, examples in enumerate(batches):
                outputs = _in_float64(jax.device_get(self(variables, examples)))
                for row in range(min(size, count - index * size)):
                    yield jax.tree.map(functools.partial(np.take, indices=row, axis=0), outputs)

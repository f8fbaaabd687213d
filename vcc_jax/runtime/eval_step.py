"""Predicts a split and adds up the config's loss terms on it, in one pass."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from vcc_jax.batches.batch import DatasetStats, Outputs
from vcc_jax.batches.examples import DeviceExamples, Example
from vcc_jax.configuration.schema import Config
from vcc_jax.runs.fingerprints import compilation_key
from vcc_jax.runtime.devices import AXIS, Devices
from vcc_jax.runtime.forward import USUAL_OUTPUTS, Forward, HostOutputs
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.runtime.program_names import NOT_IN_NAME
from vcc_jax.runtime.terms import Terms, prediction_pass

# The traced options travel to the devices beside the weights, and the sums come back beside the outputs.
_OPTIONS, _SUMS = "term_options", "term_sums"


class TermSums:
    """Totals and counts over the batches so far."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

    def add(self, sums: dict[str, np.ndarray]) -> None:
        for name, total_and_count in sums.items():
            self._sums[name] += total_and_count

    def means(self) -> dict[str, float | None]:
        """None for a term that counted nothing."""
        return {name: float(total / count) if count else None for name, (total, count) in self._sums.items()}


class Scored(NamedTuple):
    outputs: list[HostOutputs]
    means: dict[str, float | None]  # Of "loss/<term>", and of what the model monitors.


@dataclasses.dataclass(frozen=True)
class _PredictWithTerms:
    """A `Compute`. Equal ones share their compilation."""

    terms: Terms = dataclasses.field(compare=False)
    code: tuple[int | str, ...] = dataclasses.field(metadata=NOT_IN_NAME)  # It stands for the terms.
    devices: int
    size: int  # Of a batch over all devices, without the padding that lets them share it evenly.

    def __call__(
        self, method: Method, variables: Variables, examples: DeviceExamples, summary: DatasetStats | None
    ) -> Outputs:
        terms = self.terms.with_traced(variables[_OPTIONS])
        variables = {name: values for name, values in variables.items() if name != _OPTIONS}
        rows = len(examples["valid"])
        places = jax.lax.axis_index(AXIS) * rows + jnp.arange(rows)
        examples = examples | {"valid": examples["valid"] & (places < self.size)}
        own = prediction_pass(method, variables, examples, summary)
        shares = terms.shares(own, self.devices, self.size) | own.monitored()
        sums = {name: jnp.array(share, method.wide_dtype) for name, share in shares.items()}
        # Outputs have a row for each example. The batch's first row carries its sums.
        in_first_row = jax.tree.map(
            lambda pair: jnp.where(places[:, None] == 0, pair, 0), jax.lax.psum(sums, AXIS)
        )
        return cast(Outputs, {**method.with_probabilities(own.outputs), _SUMS: in_first_row})


class TermScorer:
    """Its batches are as large as training's microbatches on any devices, since a term may compare examples."""

    def __init__(
        self,
        method: Method,
        config: Config,
        terms: Iterable[str],
        devices: Devices,
        summary: DatasetStats | None,
        names: Sequence[str] = USUAL_OUTPUTS,
    ) -> None:
        fixed, traced = Terms.of(config, terms).split_traced()
        self._size = config.train.microbatch_size or config.train.batch_size
        self._padded_size = math.ceil(self._size / len(devices.all)) * len(devices.all)
        code = compilation_key(fixed, [term.function for term in fixed.all])
        compute = _PredictWithTerms(fixed, code, len(devices.all), self._size)
        self._forward = Forward(method, devices, summary, compute, (*names, _SUMS))
        with method.numerics():
            self._options = devices.replicate(method.cast(traced))

    def each(
        self,
        variables: Variables,
        load: Callable[[int], Example],
        count: int,
        longest: int | None,
        sums: TermSums,
    ) -> Iterator[HostOutputs]:
        """As `Forward.each`. Meanwhile it adds the terms to `sums`."""
        full_batches, rest = divmod(count, self._size)

        def load_slot(slot: int) -> Example:
            batch, place = divmod(slot, self._padded_size)
            row = batch * self._size + (place if place < self._size else 0)
            return load(row) | {"position": np.array(row, np.uint32)}

        slots = full_batches * self._padded_size + rest
        variables = variables | {_OPTIONS: self._options}
        for slot, outputs in enumerate(
            self._forward.each(variables, load_slot, slots, self._padded_size, longest)
        ):
            sums.add(outputs.pop(_SUMS))
            if slot % self._padded_size < self._size:
                yield outputs

    def score(
        self, variables: Variables, load: Callable[[int], Example], count: int, longest: int | None
    ) -> Scored:
        sums = TermSums()
        outputs = list(self.each(variables, load, count, longest, sums))
        return Scored(outputs, sums.means())

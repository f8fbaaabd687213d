"""Each case's share of the loss terms, from which their intervals and paired tests are made."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from vcc_jax.batches.batch import DatasetStats, Outputs
from vcc_jax.batches.examples import DeviceExamples, Example
from vcc_jax.batches.hooks import NeedsPlainOptions, with_readable_options
from vcc_jax.errors import UserError
from vcc_jax.inference.predictor import Predictor
from vcc_jax.losses.registry import BoundTerm
from vcc_jax.runs.fingerprints import compilation_key
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.runtime.terms import LossContext, Terms, prediction_pass
from vcc_jax.scoring.metrics import ratio
from vcc_jax.scoring.own_metrics import TERM_PREFIX, CaseValues

log = logging.getLogger(__name__)

# What a case's row is computed on: that case alone, its whole batch, or its batch without it.
Scope: TypeAlias = Literal["case", "batch", "others"]
Sums: TypeAlias = Float[np.ndarray, "n 2"]  # A total and a count.

_OPTIONS, _SUMS = "term_options", "term_sums"


@dataclasses.dataclass(frozen=True)
class _SumTerms:
    """A `Compute`. Equal ones share their compilation."""

    terms: Terms = dataclasses.field(compare=False)
    code: tuple[int | str, ...]  # It stands for the terms.
    scope: Scope

    def __call__(
        self, method: Method, variables: Variables, examples: DeviceExamples, summary: DatasetStats | None
    ) -> Outputs:
        terms = self.terms.with_traced(variables[_OPTIONS])
        weights = {name: values for name, values in variables.items() if name != _OPTIONS}

        def sums_of(own: LossContext) -> dict[str, Float[Array, " 2"]]:
            sums = {}
            for term in terms.all:
                try:
                    sums[TERM_PREFIX + term.name] = jnp.array(own.compute(term), method.wide_dtype)
                except NeedsPlainOptions:
                    raise
                except UserError as error:  # It needs what only training has, or several cases.
                    log.debug(error)
            return sums

        def of_case(example: DeviceExamples) -> dict[str, Float[Array, " 2"]]:
            alone = jax.tree.map(lambda values: values[None], example)
            return sums_of(prediction_pass(method, weights, alone, summary))

        def of_rows(keep: Bool[Array, " b"]) -> dict[str, Float[Array, " 2"]]:
            return sums_of(
                dataclasses.replace(whole, batch=whole.batch.replace(valid=whole.batch.valid & keep))
            )

        rows = len(examples["valid"])
        if self.scope == "case":
            return cast(Outputs, {_SUMS: jax.vmap(of_case)(examples)})
        whole = prediction_pass(method, weights, examples, summary)
        if self.scope == "others":  # What does not depend on `valid`, such as the model, still runs once.
            return cast(Outputs, {_SUMS: jax.vmap(of_rows)(~jnp.eye(rows, dtype=bool))})
        return cast(
            Outputs, {_SUMS: {name: jnp.tile(pair, (rows, 1)) for name, pair in sums_of(whole).items()}}
        )


@dataclasses.dataclass(frozen=True)
class TermValues:
    """A term that compares cases sees batches of training's size, as it does in validation."""

    predictor: Predictor
    gaze: bool
    load: Callable[[int], Example]
    count: int
    longest: int

    @property
    def batch_size(self) -> int:
        train = self.predictor.settings.train
        return min(self.count, train.microbatch_size or train.batch_size)

    def of(self, terms: Sequence[BoundTerm]) -> dict[str, CaseValues]:
        """By "loss/<term>". Those without finite shares outside training are left out."""
        sums = with_readable_options(lambda: self._sums(terms, "case"))
        of_batch = self._sums([term for term in terms if not term.per_example], "batch")
        mixing = [name for name, whole in of_batch.items() if not self._adds_up(sums.get(name), whole)]
        of_others = self._sums([term for term in terms if TERM_PREFIX + term.name in mixing], "others")
        for name in mixing:
            sums.pop(name, None)
            if name in of_others and (of_others[name] != of_batch[name]).any():  # Or else it ignores `valid`.
                sums[name] = self._jackknife(of_batch[name], of_others[name])
        finite = {name: own for name, own in sums.items() if np.isfinite(own).all()}
        return {name: CaseValues(ratio(*own.T), own[:, 1]) for name, own in finite.items()}

    def _sums(self, terms: Sequence[BoundTerm], scope: Scope) -> dict[str, Sums]:
        if not terms:
            return {}
        predictor, (fixed, traced) = self.predictor, Terms(tuple(terms)).split_traced()
        method = predictor.method_for(self.gaze)
        devices = predictor.devices if scope == "case" else select_devices(1)  # A batch must stay whole.
        compute = _SumTerms(fixed, compilation_key(fixed, [term.function for term in terms]), scope)
        forward = Forward(method, devices, predictor.summary, compute, (_SUMS,))
        with method.numerics():
            variables = devices.replicate(
                jax.device_get(predictor.variables) | {_OPTIONS: method.cast(traced)}
            )

        def load(row: int) -> Example:
            # Domains are those of the training split, so no evaluated case has one.
            return self.load(row) | {"position": np.array(row, np.uint32), "domain": np.array(-1, np.int32)}

        rows = [
            own[_SUMS] for own in forward.each(variables, load, self.count, self.batch_size, self.longest)
        ]
        return {name: np.array([row[name] for row in rows], float) for name in rows[0]}

    def _batch_sums(self, values: np.ndarray) -> np.ndarray:
        """For each case, the sum over its batch."""
        sums = np.add.reduceat(values, np.arange(0, self.count, self.batch_size))
        return sums[np.arange(self.count) // self.batch_size]

    def _adds_up(self, of_case: Sums | None, of_batch: Sums) -> bool:
        """Whether the cases' own sums give each full batch's value, so that they do not interact."""
        if of_case is None or of_case[of_case[:, 1] == 0, 0].any():
            return False
        full = self.count - self.count % self.batch_size
        added, whole = (ratio(*sums[:full].T) for sums in (self._batch_sums(of_case), of_batch))
        rounding = 1e-2 if self.predictor.settings.precision == "bfloat16" else 1e-4
        return np.allclose(added, whole, rtol=rounding, atol=0, equal_nan=True)

    def _jackknife(self, of_batch: Sums, of_others: Sums) -> Sums:
        """Shares that add up to each batch's sums, and differ by what leaving their case out changes."""
        sizes = self._batch_sums(np.ones(self.count))
        lost_total, lost_count = np.nan_to_num(of_batch - of_others).T
        influence = lost_total - np.nan_to_num(ratio(of_batch[:, 0], of_batch[:, 1])) * lost_count
        shares = of_batch / sizes[:, None]
        shares[:, 0] += influence - self._batch_sums(influence) / sizes
        return shares

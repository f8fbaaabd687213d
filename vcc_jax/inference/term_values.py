"""Each case's share of the loss terms, from which their intervals and paired tests are made."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from vcc_jax.batches.examples import Example
from vcc_jax.batches.hooks import with_readable_options
from vcc_jax.inference.predictor import Predictor
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.eval_step import TERM_SUMS, Scope, TermScorer
from vcc_jax.runtime.terms import BoundTerm, Terms
from vcc_jax.scoring.metrics import ratio
from vcc_jax.scoring.own_metrics import TERM_PREFIX, CaseValues

Sums: TypeAlias = Float[np.ndarray, "n 2"]  # A total and a count.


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
        predictor, method = self.predictor, self.predictor.method_for(self.gaze)
        # Not every output can be joined across devices.
        devices = predictor.devices if scope == "case" else select_devices(1)
        scorer = TermScorer(method, Terms(tuple(terms)), devices, predictor.summary, self.batch_size, scope)
        with method.numerics():
            variables = devices.replicate(jax.device_get(predictor.variables))
        rows = [outputs[TERM_SUMS] for outputs in scorer.each(variables, self.load, self.count, self.longest)]
        names = [name for name in rows[0] if name.startswith(TERM_PREFIX)]
        return {name: np.array([row[name] for row in rows], float) for name in names}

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

"""Runs a model over the cases of an evaluation, and scores its maps and loss terms on the way."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from vcc_jax.batches.examples import Example
from vcc_jax.batches.hooks import with_readable_options
from vcc_jax.batches.inputs import CaseExamples
from vcc_jax.errors import UserError
from vcc_jax.inference.ensemble import log_of_mean
from vcc_jax.inference.map_scores import MapScores, score_explanations
from vcc_jax.inference.selection import RunOnData, Selection
from vcc_jax.runs.case_values import as_columns
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.eval_step import TERM_SUMS, Scope, TermScorer
from vcc_jax.runtime.feature_cache import with_features
from vcc_jax.runtime.forward import HostOutputs
from vcc_jax.runtime.terms import BoundTerm, Terms
from vcc_jax.scoring.metrics import Probabilities, ratio
from vcc_jax.scoring.own_metrics import ATTENTION_CC, TERM_PREFIX, CaseValues
from vcc_jax.scoring.results import Estimate

log = logging.getLogger(__name__)

Sums: TypeAlias = Float[np.ndarray, "n 2"]  # A total and a count.


class TermValues:
    """Each case's share of the loss terms, from which their intervals and paired tests are made.

    A term that compares cases sees batches of training's size, as it does in validation.
    """

    def __init__(self, cases: "_Cases") -> None:
        self.cases, self.predictor, self.count = cases, cases.predictor, len(cases.indices)
        train = self.predictor.settings.train
        self.batch_size = min(self.count, train.microbatch_size or train.batch_size)

    def of(self, terms: Sequence[BoundTerm]) -> dict[str, CaseValues]:
        """The shares by "loss/<term>". A term without finite shares outside training is left out."""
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
        predictor, method = self.predictor, self.predictor.method_for(self.cases.gaze)
        # Not every output can be joined across devices.
        devices = predictor.devices if scope == "case" else select_devices(1)
        scorer = TermScorer(method, Terms(tuple(terms)), devices, predictor.summary, self.batch_size, scope)
        with method.numerics():
            variables = devices.replicate(jax.device_get(predictor.variables))
        each = scorer.each(variables, self.cases.load, self.count, self.cases.examples.longest)
        rows = [outputs[TERM_SUMS] for outputs in each]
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


@dataclasses.dataclass(frozen=True)
class CasePredictions:
    predictions: Predictions
    heads: dict[str, Probabilities] = dataclasses.field(default_factory=dict)  # Of the model's other heads.
    map_metrics: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    grad_cam_cells: list[int] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


class _Cases:
    """The selected cases, as one run takes them."""

    def __init__(self, member: RunOnData, selection: Selection, gaze: bool) -> None:
        self.predictor, self.selection, self.gaze = member.predictor, selection, gaze
        self.indices = member.indices(selection.ids)
        self.cases = [member.dataset.cases[index] for index in self.indices]
        self.examples = CaseExamples(
            member.dataset, self.predictor.method.input, self.predictor.run.record.categories
        )
        method, freeze = self.predictor.method_for(gaze), self.predictor.settings.train.freeze
        # Predictions, Grad-CAM and loss terms each pass over the cases, and so do a sweep's other runs.
        self.with_features = with_features(
            self.examples, self.indices, method, self.predictor.variables, freeze
        )

    def load(self, row: int) -> Example:
        return self.with_features(self.indices[row])

    def outputs(self) -> Iterator[HostOutputs]:
        step = self.predictor.notes.step
        log.info(f"Predicting {len(self.cases):,} cases with the checkpoint of step {step}.")
        return self.predictor.outputs(self.load, len(self.cases), self.gaze, longest=self.examples.longest)

    def predictions(self, log_probabilities: Probabilities, values: Mapping[str, CaseValues]) -> Predictions:
        task = self.predictor.task
        return Predictions(
            ids=self.selection.ids,
            splits=self.selection.splits,
            patients=[case.patient for case in self.cases],
            labels=task.encode([case.label for case in self.cases]),
            probabilities=task.normalise(np.exp(log_probabilities)),
            classes=task.classes,
            # The images' hashes let `vcc compare` tell data sets apart.
            extra={IMAGE_COLUMN: [case.pixels for case in self.cases], **as_columns(values)},
            log_odds=task.log_odds(log_probabilities),
            task_type=type(task),
        )


def predict_cases(
    member: RunOnData, selection: Selection, gaze: bool, terms: Sequence[BoundTerm], explain: int | None
) -> CasePredictions:
    predictor, own, count = member.predictor, _Cases(member, selection, gaze), len(selection.ids)
    maps = MapScores(member.dataset, predictor.summary, count)
    heads, log_probabilities = defaultdict(list), []
    for row, output in enumerate(own.outputs()):
        log_probabilities.append(output["log_probabilities"])
        for name, probabilities in output.get("heads", {}).items():
            heads[name].append(probabilities)
        if "attention" in output:
            maps.add_attention(row, own.indices[row], output["attention"])
    grad_cam_cells = score_explanations(
        predictor, own.examples, own.with_features, own.indices, gaze, maps, explain
    )

    if terms:
        log.info("Scoring the loss terms. --no-terms leaves them out.")
    values = TermValues(own).of(terms)
    notes = []
    if lost := [name for term in terms if (name := TERM_PREFIX + term.name) not in values]:
        notes.append(
            f"No score for {', '.join(lost)}: a term must be finite outside training, and heed batch.valid."
        )
    if np.isfinite(maps.values.get(ATTENTION_CC, np.nan)).any():
        values[ATTENTION_CC] = CaseValues(maps.values[ATTENTION_CC], np.ones(count))
    predictions = own.predictions(np.array(log_probabilities), values)
    of_heads = {name: np.array(probabilities, float) for name, probabilities in heads.items()}
    return CasePredictions(predictions, of_heads, maps.metrics(predictions.patients), grad_cam_cells, notes)


def predict_together(members: Sequence[RunOnData], selection: Selection, gaze: bool) -> CasePredictions:
    """The mean probabilities of an ensemble. Maps, heads and terms belong to its members."""
    first, *others = each = [
        _Cases(member, selection, gaze and member.predictor.uses_gaze) for member in members
    ]
    for own in others:
        for case, namesake in zip(first.cases, own.cases, strict=True):
            if case.label != namesake.label:
                raise UserError(
                    f"{first.predictor.run} and {own.predictor.run} read different labels for the case {case.id!r}."
                )
    logs = [np.array([output["log_probabilities"] for output in own.outputs()]) for own in each]
    return CasePredictions(first.predictions(log_of_mean(logs), {}))

"""Runs a model over the cases of an evaluation, and scores its maps on the way."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vcc_jax.batches.examples import Example
from vcc_jax.batches.inputs import CaseExamples
from vcc_jax.errors import UserError
from vcc_jax.inference.ensemble import log_of_mean
from vcc_jax.inference.map_scores import MapScores, score_explanations
from vcc_jax.inference.selection import RunOnData, Selection
from vcc_jax.inference.term_values import TermValues
from vcc_jax.runs.case_values import as_columns
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions
from vcc_jax.runtime.feature_cache import with_features
from vcc_jax.runtime.forward import HostOutputs
from vcc_jax.runtime.terms import BoundTerm
from vcc_jax.scoring.metrics import Probabilities
from vcc_jax.scoring.own_metrics import ATTENTION_CC, TERM_PREFIX, CaseValues
from vcc_jax.scoring.results import Estimate

log = logging.getLogger(__name__)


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
    values = TermValues(predictor, gaze, own.load, count, own.examples.longest).of(terms)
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
    """An ensemble has probabilities only: maps, heads and terms belong to its members."""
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

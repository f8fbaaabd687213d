"""Runs a model over the cases of an evaluation, and scores its maps on the way."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from vcc_jax.batches.examples import Example
from vcc_jax.batches.loading import CaseExamples
from vcc_jax.inference.grad_cam import GRAD_CAM_OUTPUTS, grad_cam, has_feature_map
from vcc_jax.inference.map_scores import MapScores
from vcc_jax.inference.predictor import Predictor
from vcc_jax.inference.selection import Selection
from vcc_jax.records.dataset import Dataset
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions
from vcc_jax.scoring.metrics import Probabilities
from vcc_jax.scoring.results import Estimate

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CasePredictions:
    predictions: Predictions
    heads: dict[str, Probabilities]  # Of the model's other heads.
    map_metrics: dict[str, Estimate]
    grad_cam_cells: list[int] | None


def predict_cases(
    predictor: Predictor, dataset: Dataset, selection: Selection, gaze: bool
) -> CasePredictions:
    indices = selection.indices
    cases = [dataset.cases[index] for index in indices]
    examples = CaseExamples(dataset, predictor.method.input, predictor.run.record.categories)
    maps = MapScores(dataset, predictor.summary, len(cases))
    heads = defaultdict(list)
    probabilities, log_probabilities = [], []
    log.info(
        f"Compiling, then predicting {len(cases):,} cases with the checkpoint of step {predictor.notes.step}."
    )
    outputs = predictor.outputs(
        lambda row: examples(indices[row]), len(cases), gaze, longest=examples.longest
    )
    for row, output in enumerate(outputs):
        probabilities.append(output["probabilities"])
        log_probabilities.append(output["log_probabilities"])
        for name, values in output.get("heads", {}).items():
            heads[name].append(values)
        if "attention" in output:
            maps.add_attention(row, indices[row], output["attention"])
    masked = {row: index for row, index in enumerate(indices) if dataset.has_mask(index)}
    grad_cam_cells = _score_grad_cam(predictor, examples, masked, gaze, maps)

    predictions = Predictions(
        ids=[case.id for case in cases],
        splits=selection.splits,
        patients=[case.patient for case in cases],
        labels=predictor.task.encode([case.label for case in cases]),
        probabilities=np.array(probabilities, float),
        classes=predictor.classes,
        extra={IMAGE_COLUMN: [case.pixels for case in cases]},  # Lets `vcc compare` tell data sets apart.
        log_odds=predictor.task.log_odds(np.array(log_probabilities)),
        task_type=type(predictor.task),
    )
    of_heads = {name: np.array(values, float) for name, values in heads.items()}
    return CasePredictions(predictions, of_heads, maps.metrics(predictions.patients), grad_cam_cells)


def _score_grad_cam(
    predictor: Predictor, examples: CaseExamples, masked: Mapping[int, int], gaze: bool, maps: MapScores
) -> list[int] | None:
    """Explains the true class of the cases with a lesion, given as {row: index}. Returns the map's shape."""
    if not masked or not has_feature_map(predictor.method_for(gaze), predictor.variables, predictor.summary):
        return None
    log.info(f"Compiling Grad-CAM, then scoring it on the {len(masked):,} cases with a mask.")
    indices = list(masked.values())

    def load_case(place: int) -> Example:
        example = examples(indices[place])
        return example | {"target": predictor.task.class_to_explain(example["label"])}

    outputs = predictor.outputs(
        load_case, len(masked), gaze, longest=examples.longest, compute=grad_cam, names=GRAD_CAM_OUTPUTS
    )
    for (row, index), output in zip(masked.items(), outputs, strict=True):
        maps.add_grad_cam(row, index, output["grad_cam"])
    return list(output["grad_cam"].shape)

"""`evaluate`: scores a run on one split of a data set."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vcc_jax.batches.inputs import Arrays
from vcc_jax.batches.loading import CaseExamples, cells, columns_fingerprint
from vcc_jax.cases.case import Case
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.inference.grad_cam import GradCamForward, has_feature_map
from vcc_jax.inference.map_scores import MapScores
from vcc_jax.inference.predictor import Predictor, load
from vcc_jax.inference.selection import Selection, is_first_data, is_own_data, select
from vcc_jax.records.dataset import Dataset, open_dataset
from vcc_jax.runs.evaluations import (
    Kind,
    ScoredWeights,
    check_out_folder,
    remember_data_folder,
    save_evaluation,
    short_digest,
    tidy_evaluations,
)
from vcc_jax.runs.predictions import IMAGE_COLUMN, Predictions
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import read_seen
from vcc_jax.scoring.intervals import Estimate
from vcc_jax.scoring.log_odds import from_log_probabilities
from vcc_jax.scoring.scores import score_predictions

log = logging.getLogger(__name__)

MAX_GROUPS = 100
_HEAD_METRICS = ("accuracy", "auc", "f1", "precision", "recall")
_NO_SIGNATURES = (
    "Version 0.1.0 recorded this run's training images, so a copy that was both renamed and saved anew is not "
    "recognised. Repeat the run's `vcc train` command once to record them fully."
)


def _groups(dataset: Dataset, indices: Sequence[int], column: str) -> dict[str, list[int]]:
    values, rows = cells(dataset, column), defaultdict(list)
    for row, index in enumerate(indices):
        rows[values[index]].append(row)
    if len(rows) > MAX_GROUPS:
        raise UserError(
            f"--by {column}: the column has {len(rows):,} different values; the limit is {MAX_GROUPS}."
        )
    return dict(sorted(rows.items()))


def _score(predictor: Predictor, predictions: Predictions, at_threshold: bool) -> dict[str, Any]:
    majority = None if predictor.summary is None else int(np.argmax(predictor.summary.class_counts))
    notes = predictor.notes if at_threshold else {}
    return score_predictions(
        predictions.labels,
        predictions.probabilities,
        predictor.classes,
        predictor.run.record.positive,
        predictions.patients,
        notes.get("threshold"),
        majority,
        log_odds=predictions.log_odds,
        threshold_log_odds=notes.get("threshold_log_odds"),
    )


def _score_grad_cam(
    predictor: Predictor, examples: CaseExamples, masked: Mapping[int, int], gaze: bool, maps: MapScores
) -> list[int] | None:
    """Explains the true class of the cases with a lesion, given as {row: index}. Returns the map's shape."""
    if not masked or not has_feature_map(predictor.method_for(gaze), predictor.variables, predictor.summary):
        return None
    log.info(f"Compiling Grad-CAM, then scoring it on the {len(masked):,} cases with a mask.")
    indices = list(masked.values())

    def load_case(place: int) -> Arrays:
        example = examples(indices[place])
        return example | {"target": example["label"]}

    outputs = predictor.outputs(load_case, len(masked), gaze, longest=examples.longest, kind=GradCamForward)
    for (row, index), output in zip(masked.items(), outputs, strict=True):
        maps.add_grad_cam(row, index, output["grad_cam"])
    return list(output["grad_cam"].shape)


def _predict(
    predictor: Predictor, dataset: Dataset, selection: Selection, gaze: bool
) -> tuple[Predictions, dict[str, Any]]:
    """The predictions, and the part of the result that scores the model's other heads and its maps."""
    indices = selection.indices
    cases = [dataset.cases[index] for index in indices]
    examples = CaseExamples(dataset, predictor.method.input, predictor.run.record.categories)
    maps, heads = MapScores(dataset, predictor.summary, len(cases)), defaultdict(list)
    probabilities, log_probabilities = [], []
    log.info(
        f"Compiling, then predicting {len(cases):,} cases with the checkpoint of step {predictor.notes['step']}."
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
        labels=np.array([case.label for case in cases]),
        probabilities=np.array(probabilities, float),
        classes=predictor.classes,
        extra={IMAGE_COLUMN: [case.pixels for case in cases]},  # Lets `vcc compare` tell data sets apart.
        log_odds=from_log_probabilities(log_probabilities),
    )
    metrics: dict[str, Estimate] = {}
    for name, values in heads.items():
        of_head = dataclasses.replace(predictions, probabilities=np.array(values, float), log_odds=None)
        scores = _score(predictor, of_head, at_threshold=False)["metrics"]
        metrics |= {f"{metric}_{name}": scores[metric] for metric in _HEAD_METRICS}
    return predictions, {
        "metrics": metrics | maps.metrics(predictions.patients),
        "grad_cam_cells": grad_cam_cells,
    }


def _check_gaze(predictor: Predictor, cases: Sequence[Case], gaze: bool) -> None:
    predictor.method.require_gaze([case.id for case in cases if not case.has_gaze])
    if gaze and not predictor.uses_gaze:
        raise UserError("--gaze would change nothing: this model takes no gaze.")
    if gaze and not any(case.has_gaze for case in cases):
        raise UserError("--gaze would change nothing: these cases have no gaze.")


def _open(
    run: str | Path | Run | Predictor, overrides: Mapping[str, Any] | None, devices: int | None
) -> Predictor:
    if not isinstance(run, Predictor):
        return load(run, overrides, devices=devices)
    if overrides:
        raise UserError("A loaded run takes no further overrides. Give them to vcc_jax.load.")
    return run


def evaluate(
    run: str | Path | Run | Predictor,
    *,
    data: str | Path,
    split: str = "test",
    overrides: Mapping[str, Any] | None = None,
    gaze: bool = False,
    by: Sequence[str] = (),
    out: str | Path | None = None,
    devices: int | None = None,
    unrelated: bool = False,
) -> dict[str, Any]:
    """Metrics with 95% intervals. Writes predictions.csv and evaluation.json into `out`.

    By default, the plain test evaluation goes into the run's folder, and any other into RUN/evaluations/NAME.
    With `gaze`, the model is also given the readers' gaze. `by` names columns to break the results down by.
    `unrelated` vouches that ids which the data shares with the run's name other cases and patients.
    """
    data, predictor = local_path(data), _open(run, overrides, devices)
    run = predictor.run
    out = None if out is None else check_out_folder(run, local_path(out))
    seen = read_seen(run)
    dataset = open_dataset(data, predictor.config.data, classes=predictor.classes, make_splits=False)
    selection = select(run, seen, dataset, data, split, unrelated)
    groups = {column: _groups(dataset, selection.indices, column) for column in by}
    _check_gaze(predictor, [dataset.cases[index] for index in selection.indices], gaze)

    predictions, further = _predict(predictor, dataset, selection, gaze)
    # The threshold was chosen on predictions made without a reader's gaze.
    at_threshold = not gaze or predictor.needs_gaze
    result = _score(predictor, predictions, at_threshold)
    result |= further | {"metrics": result["metrics"] | further["metrics"], "bit_depth": dataset.bit_depth}
    result["by"] = {
        column: {
            value: _score(predictor, predictions.take(rows), at_threshold) for value, rows in own.items()
        }
        for column, own in groups.items()
    }
    result["notes"] += selection.notes

    changes = tuple(sorted(f"{key}={value}" for key, value in predictor.overrides.items()))
    kind = Kind(split, gaze, predictor.checkpoint, changes)
    if out is None:
        tidy_evaluations(run)
    if seen.sources:
        own_data = is_own_data(predictor, seen, dataset, selection)
    else:
        own_data = is_first_data(run, kind, predictions)
    kind = dataclasses.replace(kind, own_data=own_data)
    if not own_data and seen.has_format_1_source:
        result["notes"].append(_NO_SIGNATURES)

    fingerprint = short_digest(
        dataset.fingerprint | columns_fingerprint(dataset, predictor.config.input.columns)
    )
    saved = save_evaluation(
        run, result, predictions, kind, ScoredWeights.of(predictor.notes), fingerprint, out
    )
    remember_data_folder(fingerprint, data)
    log.info(f"The results ({kind.describe()}) are in {saved.folder}.")
    return saved.result

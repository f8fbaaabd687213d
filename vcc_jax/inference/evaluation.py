"""`evaluate`: scores a run on one split of a data set."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vcc_jax.cases.case import Case
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.inference.case_predictions import CasePredictions, predict_cases
from vcc_jax.inference.predictor import Predictor, load
from vcc_jax.inference.selection import is_first_data, is_own_data, select
from vcc_jax.records.columns import cells, columns_fingerprint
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
from vcc_jax.runs.predictions import Predictions
from vcc_jax.runs.run import Run
from vcc_jax.runs.seen import read_seen
from vcc_jax.scoring.results import Estimate, EvaluationResult, ScoredCases

log = logging.getLogger(__name__)

MAX_GROUPS = 100
_HEAD_METRICS = ("accuracy", "auc", "f1", "precision", "recall")
_NO_SIGNATURES = (
    "Version 0.1.0 recorded this run's training images, so a copy that was both renamed and saved anew is not "
    "recognised. Repeat the run's `vcc train` command once to record them fully."
)


def _groups(dataset: Dataset, indices: Sequence[int], column: str) -> dict[str, list[int]]:
    """For each value of the column, the rows of the evaluation that have it."""
    values = cells(dataset, column)
    rows = defaultdict(list)
    for row, index in enumerate(indices):
        rows[values[index]].append(row)
    if len(rows) > MAX_GROUPS:
        raise UserError(
            f"--by {column}: the column has {len(rows):,} different values; the limit is {MAX_GROUPS}."
        )
    return dict(sorted(rows.items()))


def _score(predictor: Predictor, predictions: Predictions, gaze: bool) -> ScoredCases:
    return predictor.task.score(
        predictions.labels,
        predictions.probabilities,
        patients=predictions.patients,
        log_odds=predictions.log_odds,
        validation=predictor.validation_for(gaze),
        class_counts=None if predictor.summary is None else np.asarray(predictor.summary.class_counts),
    )


def _head_metrics(predictor: Predictor, found: CasePredictions) -> dict[str, Estimate]:
    labels, patients = found.predictions.labels, found.predictions.patients
    metrics: dict[str, Estimate] = {}
    for head, probabilities in found.heads.items():
        own = predictor.task.score(labels, probabilities, patients=patients)["metrics"]
        metrics |= {f"{metric}_{head}": own[metric] for metric in _HEAD_METRICS}
    return metrics


def _check_gaze(predictor: Predictor, cases: Sequence[Case], gaze: bool) -> None:
    predictor.method.require_gaze([case.id for case in cases if not case.has_gaze])
    if gaze:
        predictor.require_use_for_gaze()
    if gaze and not any(case.has_gaze for case in cases):
        raise UserError("--gaze would change nothing: these cases have no gaze.")


def _open(
    run: str | Path | Run | Predictor, overrides: Mapping[str, object] | None, devices: int | None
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
    overrides: Mapping[str, object] | None = None,
    gaze: bool = False,
    by: Sequence[str] = (),
    out: str | Path | None = None,
    devices: int | None = None,
    unrelated: bool = False,
) -> EvaluationResult:
    """Metrics with 95% intervals. Writes predictions.csv and evaluation.json into `out`.

    By default, the plain test evaluation goes into the run's folder, and any other into RUN/evaluations/NAME.
    With `gaze`, the model is also given the readers' gaze. `by` names columns to break the results down by.
    `unrelated` vouches that ids which the data shares with the run's name other cases and patients.
    """
    data = local_path(data)
    predictor = _open(run, overrides, devices)
    run, settings = predictor.run, predictor.settings
    out = None if out is None else check_out_folder(run, local_path(out))
    seen = read_seen(run)
    dataset = open_dataset(data, settings.data, classes=predictor.classes, make_splits=False)
    selection = select(run, seen, dataset, data, split, unrelated)
    groups = {column: _groups(dataset, selection.indices, column) for column in by}
    _check_gaze(predictor, [dataset.cases[index] for index in selection.indices], gaze)

    found = predict_cases(predictor, dataset, selection, gaze)
    predictions = found.predictions
    scores = _score(predictor, predictions, gaze)
    scores["metrics"] |= _head_metrics(predictor, found) | found.map_metrics
    scores["notes"] += selection.notes
    by_column = {
        column: {value: _score(predictor, predictions.take(rows), gaze) for value, rows in rows_of.items()}
        for column, rows_of in groups.items()
    }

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
        scores["notes"].append(_NO_SIGNATURES)

    fingerprint = short_digest(dataset.fingerprint | columns_fingerprint(dataset, settings.input.columns))
    result = {
        **scores,
        "grad_cam_cells": found.grad_cam_cells,
        "bit_depth": dataset.bit_depth,
        "by": by_column,
    }
    weights = ScoredWeights(predictor.notes.step, predictor.notes.checksum)
    saved = save_evaluation(run, result, predictions, kind, weights, fingerprint, out)
    remember_data_folder(fingerprint, data)
    log.info(f"The results ({kind.describe()}) are in {saved.folder}.")
    return saved.result

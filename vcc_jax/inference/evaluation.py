"""`evaluate`: scores a run on one split of a data set."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vcc_jax.data.case_examples import CaseExamples, cells
from vcc_jax.data.cases import SPLITS
from vcc_jax.data.dataset import Dataset, open_dataset
from vcc_jax.data.inputs import Arrays
from vcc_jax.errors import UserError, choose
from vcc_jax.evaluation.predictions import FILE_NAME, Predictions, write_predictions
from vcc_jax.evaluation.scores import score_predictions
from vcc_jax.files import write_json
from vcc_jax.inference.grad_cam import GradCamForward, has_feature_map
from vcc_jax.inference.map_scores import MapScores
from vcc_jax.inference.predictor import Predictor, load
from vcc_jax.runs import Run

log = logging.getLogger(__name__)

RESULT_NAME = "evaluation.json"
FORMAT_VERSION = 1
MAX_GROUPS = 100
_HEAD_METRICS = ("accuracy", "auc", "f1", "precision", "recall")


def splits_for(run: Run, dataset: Dataset) -> list[str]:
    """Each case's split. One that the run trained or validated on keeps that role, whatever the folder says."""
    seen = [case for case in run.cases() if case["split"] != "test"]
    by_pixels = {case["pixels"]: case["split"] for case in seen}
    # Patient ids such as "1" recur between data sets, so they count only where the images overlap too.
    pixels = {case["pixels"] for case in run.cases()}
    is_same_source = any(case.pixels in pixels for case in dataset.cases)
    by_patient = {case["patient"]: case["split"] for case in seen if case["patient"] and is_same_source}
    return [
        by_pixels.get(case.pixels) or by_patient.get(case.patient) or case.split for case in dataset.cases
    ]


def _select(run: Run, dataset: Dataset, split: str, data: Path) -> tuple[list[int], list[str]]:
    wanted = choose({"all": SPLITS, **{name: (name,) for name in SPLITS}}, split, "split")
    splits = splits_for(run, dataset)
    indices = [index for index, name in enumerate(splits) if name in wanted]
    if not indices:
        raise UserError(
            f"{data} has no {split} case that {run} has not used otherwise. --split all scores every case."
        )
    if split == "test" and (used := len(dataset.indices("test")) - len(indices)):
        log.info(
            f"{used:,} cases are left out, because the run trained or validated on them or their patients."
        )
    return indices, [splits[index] for index in indices]


def _groups(dataset: Dataset, indices: Sequence[int], column: str) -> dict[str, list[int]]:
    values, rows = cells(dataset, column), defaultdict(list)
    for row, index in enumerate(indices):
        rows[values[index]].append(row)
    if len(rows) > MAX_GROUPS:
        raise UserError(
            f"--by {column}: the column has {len(rows):,} different values; the limit is {MAX_GROUPS}."
        )
    return dict(sorted(rows.items()))


def _score(predictor: Predictor, predictions: Predictions, threshold: float | None) -> dict[str, Any]:
    majority = None if predictor.summary is None else int(np.argmax(predictor.summary.class_counts))
    return score_predictions(
        predictions.labels,
        predictions.probabilities,
        predictor.classes,
        predictor.run.info["positive"],
        predictions.patients,
        threshold,
        majority,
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
) -> dict[str, Any]:
    """Metrics with 95% intervals. Writes predictions.csv and evaluation.json into `out` (default: the run).

    With `gaze`, the model is also given the readers' gaze. `by` names columns to break the results down by.
    """
    predictor = run if isinstance(run, Predictor) else load(run, overrides, devices=devices)
    run, data = predictor.run, Path(data)
    dataset = open_dataset(data, predictor.config.data, classes=predictor.classes, make_splits=False)
    indices, splits = _select(run, dataset, split, data)
    cases = [dataset.cases[index] for index in indices]
    groups = {column: _groups(dataset, indices, column) for column in by}
    predictor.method.require_gaze([case.id for case in cases if not case.has_gaze])
    if gaze and not (predictor.uses_gaze and any(case.has_gaze for case in cases)):
        raise UserError(
            f"--gaze would change nothing: {'these cases have' if predictor.uses_gaze else 'this model takes'} no gaze."
        )

    examples = CaseExamples(dataset, predictor.method.input, run.info.get("categories", {}))
    maps, probabilities, heads = MapScores(dataset, predictor.summary, len(cases)), [], defaultdict(list)
    log.info(
        f"Compiling, then predicting {len(cases):,} cases with the checkpoint of step {predictor.notes['step']}."
    )
    outputs = predictor.outputs(
        lambda row: examples(indices[row]), len(cases), gaze, longest=examples.longest
    )
    for row, output in enumerate(outputs):
        probabilities.append(output["probabilities"])
        for name, values in output.get("heads", {}).items():
            heads[name].append(values)
        if "attention" in output:
            maps.add_attention(row, indices[row], output["attention"])
    masked = {row: index for row, index in enumerate(indices) if dataset.has_mask(index)}
    grad_cam_cells = _score_grad_cam(predictor, examples, masked, gaze, maps)

    ids, patients = [case.id for case in cases], [case.patient for case in cases]
    labels = np.array([case.label for case in cases])
    hashes = {"image_sha256": [case.pixels for case in cases]}  # Lets `vcc compare` tell data sets apart.

    def predictions_of(values: list[np.ndarray]) -> Predictions:
        return Predictions(ids, splits, patients, labels, np.array(values, float), predictor.classes, hashes)

    predictions = predictions_of(probabilities)
    # The threshold was chosen on predictions made without a reader's gaze.
    threshold = None if gaze and not predictor.needs_gaze else predictor.notes.get("threshold")
    result = _score(predictor, predictions, threshold)
    for name, values in heads.items():
        metrics = _score(predictor, predictions_of(values), None)["metrics"]
        result["metrics"] |= {f"{metric}_{name}": metrics[metric] for metric in _HEAD_METRICS}
    result["metrics"] |= maps.metrics(patients)
    result["grad_cam_cells"] = grad_cam_cells
    result["by"] = {
        column: {value: _score(predictor, predictions.take(rows), threshold) for value, rows in own.items()}
        for column, own in groups.items()
    }
    if split != "test" and any(name != "test" for name in splits) and run.cases():
        result["notes"].append(
            "These are not only test cases: where the run has seen them, the scores are optimistic."
        )
    result |= {"split": split, "data": str(data.absolute()), "gaze": gaze, "step": predictor.notes["step"]}

    folder = run.path if out is None else Path(out)
    write_predictions(folder / FILE_NAME, predictions)
    write_json(folder / RESULT_NAME, {"format_version": FORMAT_VERSION} | result)
    return result

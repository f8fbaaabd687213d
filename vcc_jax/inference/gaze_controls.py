"""Two controls for a model that reads gaze when it predicts: the gaze alone, and another image's gaze."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vcc_jax.evaluation.gaze_only import Features, describe_gaze, gaze_only_probabilities
from vcc_jax.inference.case_predictions import predict_together
from vcc_jax.inference.selection import RunOnData, Selection
from vcc_jax.records.dataset import Dataset
from vcc_jax.records.gaze_controls import ControlledDataset
from vcc_jax.scoring.metrics import Probabilities

MAX_FITTED_CASES = 5000


def _features(dataset: Dataset, indices: Sequence[int]) -> Features:
    return np.array([describe_gaze(dataset[index], dataset.frame(index)) for index in indices])


def _gaze_only(member: RunOnData, selection: Selection, unrelated: bool) -> Probabilities | None:
    dataset, task = member.dataset, member.predictor.task
    roles = member.roles(refuse_doubts=False, unrelated=unrelated)
    training = [index for index, case in enumerate(dataset.cases) if roles[case.id] == "train"]
    training = sorted(np.random.default_rng(0).permutation(training)[:MAX_FITTED_CASES].tolist())
    labels = [dataset.cases[index].label for index in training]
    if len(set(labels)) < 2 or not any(dataset.cases[index].has_gaze for index in training):
        return None
    scored = _features(dataset, member.indices(selection.ids))
    return gaze_only_probabilities(task, _features(dataset, training), task.encode(labels), scored)


def _other_gaze(members: Sequence[RunOnData], selection: Selection, gaze: bool) -> Probabilities | None:
    swapped = []
    for member in members:
        gazed = [index for index in member.indices(selection.ids) if member.dataset.cases[index].has_gaze]
        if len(gazed) < 2:
            return None
        dataset = ControlledDataset(member.dataset, gazed, "other", share=1.0, seed=0)
        swapped.append(dataclasses.replace(member, dataset=dataset))
    return predict_together(swapped, selection, gaze).predictions.probabilities


def predict_controls(
    members: Sequence[RunOnData], selection: Selection, gaze: bool, unrelated: bool
) -> tuple[dict[str, Probabilities], list[str]]:
    """Each control's probabilities by its name, and notes. Both are empty if no gaze is read."""
    if not gaze and not any(member.predictor.needs_gaze for member in members):
        return {}, []
    controls, notes = {}, ["This model reads gaze when it predicts."]
    if (alone := _gaze_only(members[0], selection, unrelated)) is None:
        notes.append("There is no gaze-only baseline: the data lacks training cases with gaze to fit it on.")
    else:
        controls["gaze_only"] = alone
        notes.append("auc_gaze_only is what the gaze gives without the image, fitted on training cases.")
    if (swapped := _other_gaze(members, selection, gaze)) is None:
        notes.append("There is no score with another image's gaze: fewer than two of the cases have gaze.")
    else:
        controls["other_gaze"] = swapped
        notes.append("auc_other_gaze is the model's when each case gets the gaze of another.")
    return controls, [" ".join(notes)]

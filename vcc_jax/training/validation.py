"""Scores the validation split, which alone picks the checkpoint and the threshold."""

import numpy as np

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import Loader
from vcc_jax.errors import TrainingError
from vcc_jax.evaluation.attention import attention_cc
from vcc_jax.runtime.checkpoints import ValidationScores
from vcc_jax.runtime.devices import Devices
from vcc_jax.runtime.eval_step import TERM_SUMS, TermScorer
from vcc_jax.runtime.method import Variables
from vcc_jax.runtime.terms import Terms
from vcc_jax.scoring.metrics import Probabilities
from vcc_jax.scoring.own_metrics import own_metric_value
from vcc_jax.tasks.answers import fit_answers
from vcc_jax.training.data import TrainData
from vcc_jax.training.monitor import ATTENTION_CC, Scores
from vcc_jax.training.schedule import Stage


def score_predictions(prepared: TrainData, log_probabilities: Probabilities) -> Scores:
    """The task's and the config's metrics, before calibration. Also the calibration and the thresholds."""
    task, labels = prepared.dataset.task, prepared.labels("validation")
    probabilities = task.normalise(np.exp(log_probabilities))
    own = {
        name: own_metric_value(name, entry, labels, probabilities)
        for name, entry in prepared.config.metrics.items()
    }
    fitted = fit_answers(task, labels, log_probabilities, calibrate=False, rule="youden")
    return task.validate(labels, log_probabilities) | fitted | own


def validate(
    prepared: TrainData,
    examples: Loader,
    stage: Stage,
    devices: Devices,
    summary: DatasetStats,
    variables: Variables,
    step: int,
) -> ValidationScores:
    """One forward pass gives all the scores."""
    dataset = prepared.dataset
    cases = dataset.indices("validation")
    method = prepared.method.with_model(**stage.model)
    terms, train = Terms.of(prepared.config, stage.terms), prepared.config.train
    size = train.microbatch_size or train.batch_size
    names = ("log_probabilities", "attention")
    scorer = TermScorer(method, terms, devices, summary, size, names=names)
    outputs = scorer.each(variables, lambda row: examples(cases[row]), len(cases), prepared.examples.longest)
    log_probabilities, sums, correlations = [], [], []
    for index, output in zip(cases, outputs, strict=True):
        log_probabilities.append(output["log_probabilities"])
        sums.append(output[TERM_SUMS])
        if "attention" in output and dataset.cases[index].has_gaze:
            record = dataset[index]
            correlations.append(attention_cc(output["attention"], record["gaze"], record["inside"]))
    if np.isnan(log_probabilities).any():
        raise TrainingError(f"The validation predictions are not finite at step {step}.")

    scores = {**scorer.means(sums), **score_predictions(prepared, np.array(log_probabilities))}
    if defined := [value for value in correlations if np.isfinite(value)]:
        scores[ATTENTION_CC] = float(np.mean(defined))
    return ValidationScores.of(scores)


def log_entries(scores: ValidationScores | None) -> dict[str, float | None]:
    named = scores.without_thresholds() if scores else {}
    return {f"validation/{name}": value for name, value in named.items()}

"""One method's scores on the compared cases, over its seeds."""

import dataclasses
from typing import Self

import numpy as np

from vcc_jax.evaluation.comparison import paired
from vcc_jax.evaluation.comparison.metric_choice import ComparedMetrics
from vcc_jax.evaluation.comparison.pairing import Cases, Repeat
from vcc_jax.evaluation.comparison.results import MethodScores
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.runs.shortcut_column import robust_auc_of
from vcc_jax.scoring.intervals import (
    Draws,
    bootstrap,
    bootstrap_estimate,
    estimate,
    logit_interval,
    wilson_bound,
    without_interval,
)
from vcc_jax.scoring.results import Estimate
from vcc_jax.scoring.robust import ROBUST_AUC


@dataclasses.dataclass(frozen=True, eq=False)
class MeasuredMethod:
    name: str
    repeats: list[Repeat]
    values: dict[str, paired.BySeed]  # Of each metric.
    draws: dict[str, Draws]  # Of each metric's mean over the repeats.

    @classmethod
    def of(cls, name: str, repeats: list[Repeat], cases: Cases, metrics: ComparedMetrics) -> Self:
        scorers = [metrics.all(repeat.predictions) for repeat in repeats]
        plain = [scorer(np.ones((1, len(cases.ids)))) for scorer in scorers]
        resampled = [bootstrap(scorer, cases.units) for scorer in scorers]
        values = {metric: np.concatenate([one[metric] for one in plain]) for metric in plain[0]}
        draws = {metric: np.mean([one[metric] for one in resampled], axis=0) for metric in plain[0]}
        return cls(name, repeats, values, draws)

    @property
    def runs(self) -> list[ScoredRun]:
        return [run for repeat in self.repeats for run in repeat.runs]

    def scores(self, cases: Cases, compared: ComparedMetrics) -> MethodScores:
        if len(self.repeats) == 1:
            metrics = {name: found | {"sd": None} for name, found in self._alone(cases, compared).items()}
        else:
            metrics = {name: self._over_seeds(name, cases, compared) for name in self.values}
        return {
            "name": self.name,
            "runs": [str(run.path) for run in self.runs],
            "seeds": len(self.repeats),
            "pretraining": "; ".join(dict.fromkeys(run.pretraining for run in self.runs)),
            "metrics": metrics,
        }

    def _alone(self, cases: Cases, compared: ComparedMetrics) -> dict[str, Estimate]:
        """The intervals of one run, as `evaluate` makes them."""
        own = self.repeats[0].predictions
        usual = cases.task.score(own.labels, own.probabilities, patients=cases.units, log_odds=own.scores)
        if compared.has_shortcut:
            usual["metrics"][ROBUST_AUC] = robust_auc_of(own, cases.task).estimate(cases.units)
        return usual["metrics"] | {
            name: bootstrap_estimate(self.values[name][0], self.draws[name], cases.units)
            for name in (*compared.stored, *compared.own)
        }

    def _over_seeds(self, metric: str, cases: Cases, compared: ComparedMetrics) -> Estimate:
        values, lowest = self.values[metric], compared.lowest(metric)
        mean = values.mean()
        if np.isnan(mean):
            return without_interval("it is undefined in a run") | {"sd": None}
        spread = paired.spread(self.draws[metric], cases.patients, [values])
        method = "bootstrap over patients and seeds"
        if lowest is None and spread:
            reach = spread.quantile * spread.error
            result = estimate(mean, (mean - reach, mean + reach), method)
        elif lowest is None:
            result = without_interval("the resamples do not vary", float(mean))
        elif spread and lowest < mean < 1:
            span = 1 - lowest
            low, high = logit_interval((mean - lowest) / span, spread.error / span, spread.quantile)
            result = estimate(mean, (lowest + span * low, lowest + span * high), method)
        else:
            patients = compared.fewest_patients(metric, self.repeats[0].predictions, cases.units)
            result = wilson_bound(mean, patients, lowest)
        return result | {"sd": float(values.std(ddof=1))}

"""One method's scores on the compared cases, over its seeds."""

import dataclasses
from typing import Self

import numpy as np

from vcc_jax.evaluation.comparison import paired
from vcc_jax.evaluation.comparison.pairing import Cases, Repeat
from vcc_jax.evaluation.comparison.results import MethodScores
from vcc_jax.evaluation.comparison.runs import ScoredRun
from vcc_jax.scoring.intervals import (
    Draws,
    bootstrap,
    estimate,
    logit_interval,
    wilson_bound,
    without_interval,
)
from vcc_jax.scoring.results import Estimate
from vcc_jax.scoring.scores import rarest_class_size


@dataclasses.dataclass(frozen=True, eq=False)
class MeasuredMethod:
    name: str
    repeats: list[Repeat]
    values: dict[str, paired.BySeed]  # Of each metric.
    draws: dict[str, Draws]  # Of each metric's mean over the repeats.

    @classmethod
    def of(cls, name: str, repeats: list[Repeat], cases: Cases) -> Self:
        task = cases.task
        scorers = [task.metrics(cases.labels, repeat.probabilities, repeat.scores) for repeat in repeats]
        plain = [scorer(np.ones((1, len(cases.ids)))) for scorer in scorers]
        resampled = [bootstrap(scorer, cases.units) for scorer in scorers]
        values = {metric: np.concatenate([one[metric] for one in plain]) for metric in task.metric_names}
        draws = {metric: np.mean([one[metric] for one in resampled], axis=0) for metric in task.metric_names}
        return cls(name, repeats, values, draws)

    @property
    def runs(self) -> list[ScoredRun]:
        return [run for repeat in self.repeats for run in repeat.runs]

    def scores(self, cases: Cases) -> MethodScores:
        if len(self.repeats) == 1:
            (only,) = self.repeats
            alone = cases.task.score(
                cases.labels, only.probabilities, patients=cases.units, log_odds=only.scores
            )
            metrics = {name: found | {"sd": None} for name, found in alone["metrics"].items()}
        else:
            metrics = {name: self._over_seeds(name, cases) for name in self.values}
        return {
            "name": self.name,
            "runs": [str(run.path) for run in self.runs],
            "seeds": len(self.repeats),
            "pretraining": "; ".join(dict.fromkeys(run.pretraining for run in self.runs)),
            "metrics": metrics,
        }

    def _over_seeds(self, metric: str, cases: Cases) -> Estimate:
        values = self.values[metric]
        mean = values.mean()
        if np.isnan(mean):
            return without_interval("it is undefined in a run") | {"sd": None}
        spread = paired.spread(self.draws[metric], cases.patients, [values])
        if spread and 0 < mean < 1:
            bounds = logit_interval(mean, spread.error, spread.quantile)
            result = estimate(mean, bounds, "bootstrap over patients and seeds")
        else:
            result = wilson_bound(mean, rarest_class_size(cases.labels, cases.units))
        return result | {"sd": float(values.std(ddof=1))}

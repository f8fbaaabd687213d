"""The scores that a run's config defines: its own metrics and its loss terms."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

from vcc_jax.configuration.schema import Config, MetricConfig
from vcc_jax.errors import UserError
from vcc_jax.inference.predictor import Predictor
from vcc_jax.losses.registry import BoundTerm, bind_term
from vcc_jax.runs.case_values import read_case_values
from vcc_jax.runs.own_scores import metrics_of, term_of
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring.case_means import TERM_PREFIX, CaseMeans
from vcc_jax.scoring.intervals import Draws, Weights, bootstrap, bootstrap_estimate, patient_units
from vcc_jax.scoring.metrics import unweighted
from vcc_jax.scoring.own_metrics import OwnMetrics
from vcc_jax.scoring.results import Estimate


@dataclasses.dataclass(frozen=True)
class ConfigScores:
    metrics: dict[str, MetricConfig]
    terms: list[BoundTerm]
    notes: list[str]  # On those whose code cannot be run.

    @classmethod
    def of(
        cls, members: Sequence[Predictor], config: Config | None, with_terms: bool, trust_code: bool
    ) -> Self:
        """From `config`, or else from the runs. Of namesakes among an ensemble's metrics, the first counts."""
        if config is not None:
            terms = [bind_term(name, entry) for name, entry in config.loss.items() if with_terms]
            return cls(dict(config.metrics), terms, [])
        metrics: dict[str, MetricConfig] = {}
        terms, failures = [], dict[str, list[str]]()
        for member in members:
            run, is_trusted = member.run, trust_code or member.trust_code
            for name in [name for name in member.settings.metrics if name not in metrics]:
                with _noting(failures, name):
                    metrics |= metrics_of(run, [name], is_trusted)
            for name in member.settings.loss if with_terms else ():
                with _noting(failures, TERM_PREFIX + name):
                    terms.append(bind_term(name, term_of(run, name, is_trusted)))
        return cls(
            metrics, terms, [f"No score for {', '.join(names)}: {cause}" for cause, names in failures.items()]
        )

    def estimates(self, predictions: Predictions) -> dict[str, Estimate]:
        """Of the own metrics, and of the terms that the predictions hold."""
        stored = read_case_values(predictions)
        terms = CaseMeans({name: values for name, values in stored.items() if name.startswith(TERM_PREFIX)})
        own = OwnMetrics(self.metrics, predictions.labels, predictions.probabilities)

        def statistics(weights: Weights) -> dict[str, Draws]:
            return own(weights) | terms(weights)

        values = unweighted(statistics, len(predictions))
        units = patient_units(predictions.patients, len(predictions))
        draws = bootstrap(statistics, units) if values else {}
        return {name: bootstrap_estimate(value, draws[name], units) for name, value in values.items()}


@contextlib.contextmanager
def _noting(failures: dict[str, list[str]], name: str) -> Iterator[None]:
    """The other scores need none of the user's code, so they are still given."""
    try:
        yield
    except UserError as error:
        failures.setdefault(str(error), []).append(name)

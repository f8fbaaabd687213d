"""Multi-label scores: each finding as two classes on the cases where it is known, and the mean over findings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Float, Int

from vcc_jax.scoring.intervals import (
    Draws,
    Patients,
    Units,
    Weights,
    bootstrap,
    bootstrap_name,
    estimate,
    patient_units,
    percentile_interval,
    wilson_bound,
    without_interval,
)
from vcc_jax.scoring.metrics import (
    METRICS,
    Decisions,
    Labels,
    LogOdds,
    Metrics,
    Probabilities,
    mean_of_defined,
    ratio,
    unweighted,
)
from vcc_jax.scoring.results import Estimate, ScoredCases
from vcc_jax.scoring.scores import AT_THRESHOLD, FEW_PATIENTS, rarest_class_size, score_predictions

FindingLabels: TypeAlias = Float[np.ndarray, "n findings"]  # 1 is present, 0 absent and NaN unknown.

SIDES = ("absent", "present")
PRESENT = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """One finding as the two classes `SIDES`."""

    name: str
    rows: Int[np.ndarray, " known"]  # The cases where it is known.
    labels: Labels
    probabilities: Probabilities
    log_odds: LogOdds


def each_finding(
    names: Sequence[str], labels: FindingLabels, probabilities: Probabilities, log_odds: LogOdds
) -> list[Finding]:
    findings = []
    for column, name in enumerate(names):
        rows = np.flatnonzero(~np.isnan(labels[:, column]))
        stated, odds = probabilities[rows, column], log_odds[rows, column]
        sides = np.column_stack([1 - stated, stated]), np.column_stack([-odds, odds])
        findings.append(Finding(name, rows, labels[rows, column].astype(int), *sides))
    return findings


def fewest_patients(findings: Sequence[Finding], units: Units) -> int:
    """On either side of any finding."""
    return min(
        (rarest_class_size(one.labels, units[one.rows]) for one in findings if len(one.rows)), default=1
    )


class FindingMetrics:
    """The mean of each of `METRICS` over the findings, and "auc/<finding>".

    `cuts` are the log odds of the findings' thresholds, and add the means at those thresholds.
    """

    def __init__(self, findings: Sequence[Finding], cuts: Mapping[str, float] | None = None) -> None:
        self.findings = findings
        self.metrics = [Metrics(one.labels, one.probabilities, PRESENT, one.log_odds) for one in findings]
        self.at_threshold = {
            one: Decisions(one.labels, (one.log_odds[:, PRESENT] >= cuts[one.name]).astype(int), 2, PRESENT)
            for one in findings
            if cuts and one.name in cuts
        }

    def __call__(self, weights: Weights) -> dict[str, Draws]:
        # The first row is the cases as they are.
        weights = np.vstack([np.ones(weights.shape[1]), weights])
        each = [own(weights[:, one.rows]) for one, own in zip(self.findings, self.metrics, strict=True)]
        values = _means(each, METRICS)
        support = np.column_stack([weights[:, one.rows] @ one.labels for one in self.findings])
        f1 = np.column_stack([own["f1"] for own in each])
        values["f1_weighted"] = ratio(np.nansum(f1 * support, axis=1), support.sum(1))
        if decided := [own(weights[:, one.rows]) for one, own in self.at_threshold.items()]:
            values |= {f"{name}_at_threshold": mean for name, mean in _means(decided, AT_THRESHOLD).items()}
        values |= {f"auc/{one.name}": own["auc"] for one, own in zip(self.findings, each, strict=True)}
        return {name: draws[1:] for name, draws in values.items()}


def _means(each: Sequence[Mapping[str, Draws]], names: Sequence[str]) -> dict[str, Draws]:
    """Where a resample misses a rare finding, the first row stands in, so that all average the same findings."""
    by_finding = {name: np.column_stack([own[name] for own in each]) for name in names}
    # Leaving out a finding that is never predicted would reward ignoring it.
    by_finding["precision"][by_finding["recall"] == 0] = 0
    return {
        name: mean_of_defined(np.where(np.isnan(values), values[0], values))
        for name, values in by_finding.items()
    }


def score_findings(
    findings: Sequence[Finding], cases: int, patients: Patients | None, cuts: Mapping[str, float]
) -> ScoredCases:
    units = patient_units(patients, cases)
    scored = {one.name: _score_one(one, units, cuts.get(one.name)) for one in findings}
    metrics = _mean_estimates(findings, units, cuts)
    metrics |= {f"auc/{name}": own["metrics"]["auc"] for name, own in scored.items()}
    return {
        "n": cases,
        "patients": len(np.unique(units)),
        "classes": list(scored),
        "positive_class": None,
        "threshold": None,
        "metrics": metrics,
        "confusion_matrix": [],
        "majority": None,
        "notes": _notes(findings, units, cuts),
        "findings": scored,
    }


def _score_one(finding: Finding, units: Units, cut: float | None) -> ScoredCases:
    return score_predictions(
        finding.labels,
        finding.probabilities,
        SIDES,
        PRESENT,
        units[finding.rows],
        threshold=None if cut is None else scipy.special.expit(cut),
        log_odds=finding.log_odds,
        threshold_log_odds=cut,
    )


def _mean_estimates(
    findings: Sequence[Finding], units: Units, cuts: Mapping[str, float]
) -> dict[str, Estimate]:
    """All findings share each resample, as they share the patients."""
    statistics = FindingMetrics(findings, cuts)
    draws = bootstrap(statistics, units)
    results = {}
    for name, value in unweighted(statistics, len(units)).items():
        if value is None:
            results[name] = without_interval("it is undefined for every finding")
        elif bounds := percentile_interval(draws[name], int(units.max()) + 1):
            results[name] = estimate(value, bounds, bootstrap_name(units))
        else:
            results[name] = wilson_bound(value, fewest_patients(findings, units))
    return results


def _notes(findings: Sequence[Finding], units: Units, cuts: Mapping[str, float]) -> list[str]:
    ranked = [one for one in findings if len(np.unique(one.labels)) == 2]
    concerned = {
        "The mean AUC leaves out what is not both present and absent in these cases": [
            one for one in findings if one not in ranked
        ],
        "The means at the thresholds leave out what got no threshold on validation": [
            one for one in findings if cuts and one.name not in cuts
        ],
        f"Bootstrap intervals may be too narrow, as fewer than {FEW_PATIENTS} patients have or lack": [
            one for one in ranked if fewest_patients([one], units) < FEW_PATIENTS
        ],
    }
    return [f"{note}: {', '.join(one.name for one in own)}." for note, own in concerned.items() if own]

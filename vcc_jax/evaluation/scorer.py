"""The scores that stored predictions give, and subgroups of cases. `evaluate` and `compare` share them."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from vcc_jax.configuration.schema import MetricConfig
from vcc_jax.errors import UserError
from vcc_jax.evaluation.attention import mean_with_interval
from vcc_jax.runs import case_values
from vcc_jax.runs.case_values import SHORTCUT_COLUMN
from vcc_jax.runs.predictions import Predictions
from vcc_jax.scoring import intervals
from vcc_jax.scoring.intervals import Draws, Units, WeightedMetrics, Weights
from vcc_jax.scoring.metrics import AT_THRESHOLD, OF_HEADS, ROBUST_AUC, split_score, unweighted
from vcc_jax.scoring.own_metrics import CaseMeans, OwnMetrics
from vcc_jax.scoring.results import Estimate
from vcc_jax.tables import column_key
from vcc_jax.tasks.task import Task

MAX_GROUPS = 100
_MOST_UNBINNED = 10  # Different numbers in a column. More are a measurement, and no longer a code.
_NUMBER = re.compile(
    r"[<>]?=? *(-?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?) *[y+]?", re.IGNORECASE
)  # Also 058Y and >89.


def further_scores(predictions: Predictions) -> list[str]:
    """The built-in scores that the predictions' further columns give."""
    names = [ROBUST_AUC] if SHORTCUT_COLUMN in predictions.extra else []
    if case_values.variant_of(predictions, "at_threshold") is not None:
        names += [f"{metric}_at_threshold" for metric in AT_THRESHOLD]
    names += [f"{metric}_{head}" for head in case_values.head_names(predictions) for metric in OF_HEADS]
    return names + case_values.stored_names(predictions)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The scores beyond the task's metrics. One that a set of predictions lacks is undefined there."""

    task: Task
    own: Mapping[str, MetricConfig]
    further: Sequence[str]  # Built-in ones.

    def weighted(self, predictions: Predictions) -> WeightedMetrics:
        """A function that gives the task's metrics and all of these under many weightings of the cases."""
        stored = case_values.read_case_values(predictions)
        parts: list[WeightedMetrics] = [
            CaseMeans({name: stored[name] for name in self.further if name in stored}),
            OwnMetrics(self.own, predictions.labels, predictions.probabilities),
        ]
        if ROBUST_AUC in self.further:
            parts.append(case_values.robust_auc_of(predictions, self.task))
        of_variants = {
            variant: self.task.metrics(cases.labels, cases.probabilities, cases.scores)
            for variant in {"", *(split_score(name)[1] for name in self.further)}
            if (cases := case_values.variant_of(predictions, variant)) is not None
        }

        def scores(weights: Weights) -> dict[str, Draws]:
            each = {variant: metrics(weights) for variant, metrics in of_variants.items()}
            found = each[""].copy()
            for name in self.further:
                metric, variant = split_score(name)
                found[name] = each.get(variant, {}).get(metric, np.full(len(weights), np.nan))
            return found | {name: draws for part in parts for name, draws in part(weights).items()}

        return scores

    def estimates(self, predictions: Predictions, units: Units) -> dict[str, Estimate]:
        """Each of these scores with its interval."""

        @functools.cache
        def of_variant(variant: str) -> dict[str, Estimate]:
            if (cases := case_values.variant_of(predictions, variant)) is None:
                return {}
            scores = self.task.score(cases.labels, cases.probabilities, patients=units, log_odds=cases.scores)
            return scores["metrics"]

        stored, found = case_values.read_case_values(predictions), {}
        for name in self.further:
            metric, variant = split_score(name)
            if name == ROBUST_AUC:
                found[name] = case_values.robust_auc_of(predictions, self.task).estimate(units)
            elif name in stored:
                values, counts = stored[name]
                found[name] = mean_with_interval(values, units, name.endswith("_pointing"), counts)
            else:
                found[name] = of_variant(variant).get(
                    metric, intervals.without_interval("the run has no such score")
                )
        own = OwnMetrics(self.own, predictions.labels, predictions.probabilities)
        draws = intervals.bootstrap(own, units) if self.own else {}
        values_of_own = unweighted(own, len(units)).items()
        return found | {
            name: intervals.bootstrap_estimate(value, draws[name], units) for name, value in values_of_own
        }


def column_of(by: str, columns: Collection[str]) -> str:
    """The column that `--by` names, without the edges that may follow it."""
    return column_key(by if column_key(by) in columns else by.rpartition(":")[0] or by)


def subgroups(by: str, column: str, cells: Sequence[str]) -> dict[str, list[int]]:
    """The rows of each subgroup. Numbers are cut at their quartiles, or at the edges of "age:40,60"."""
    asked = "" if column_key(by) == column else by.rpartition(":")[2].strip()
    numbers = {
        cell: float(found[1].replace(",", ".")) for cell in cells if (found := _NUMBER.fullmatch(cell))
    }
    edges: Sequence[float] = ()
    if asked not in ("", "each"):
        if not numbers or not all(re.fullmatch(r" *-?\d*\.?\d+ *", edge) for edge in asked.split(",")):
            raise UserError(f"--by {by}: edges are numbers such as age:40,60, for a column of numbers.")
        edges = sorted(set(map(float, asked.split(","))))
    elif (
        not asked
        and len(set(numbers.values())) > _MOST_UNBINNED
        and column not in ("id", "patient", "domain")
    ):
        values = [numbers[cell] for cell in cells if cell in numbers]
        quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="higher").tolist()
        edges = (
            sorted({float(f"{edge:.4g}") for edge in quartiles if edge > min(values)})
            or sorted(set(values))[1:2]
        )
    bins = [f"under {edge:g}" for edge in edges[:1]]
    bins += [f"{low:g} to under {high:g}" for low, high in itertools.pairwise(edges)]
    bins += [f"{edge:g} or more" for edge in edges[-1:]]
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        rows[bins[bisect.bisect(edges, numbers[cell])] if edges and cell in numbers else cell].append(row)
    if len(rows) > MAX_GROUPS:
        raise UserError(
            f"--by {by}: the column has {len(rows):,} different values; the limit is {MAX_GROUPS}."
        )
    return {name: rows[name] for name in [*bins, *sorted(rows)] if name in rows}

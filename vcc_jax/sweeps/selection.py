"""Ranks settings by their validation scores, averaged over seeds and folds."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

from vcc_jax.sweeps.folder import SCORES, Folder, Trial


def merit(scores: Mapping[str, Any], metric: str) -> float:
    """Higher is better. Where the validation split has one class, the loss stands in for the AUC."""
    return -scores["loss"] if metric == "loss" or scores[metric] is None else scores[metric]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A setting whose trials have all finished. One with fewer seeds is never ranked: it could win by luck."""

    trials: Sequence[Trial]
    values: dict[str, Any]
    scores: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder, trials: Sequence[Trial]) -> Self | None:
        records = []
        for trial in reversed(trials):  # The last is the likeliest to be unfinished.
            records.append(folder.state(trial.name))
            if records[-1]["state"] != "finished":
                return None
        means = {}
        for name in SCORES:
            defined = [record["scores"][name] for record in records if record["scores"][name] is not None]
            means[name] = statistics.fmean(defined) if defined else None
        return cls(trials, records[0]["values"], means)

    def rank(self, metric: str) -> tuple[float, float, int]:
        """The loss settles ties, then the earlier setting. Rounding keeps a mean's last bit from doing so."""
        return round(merit(self.scores, metric), 12), -self.scores["loss"], -self.trials[0].setting


class Leaders:
    """The best setting seen for each method. A beaten one can never be chosen, so its checkpoints go."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._metric, self._keep = folder, folder.record.metric, folder.record.keep_checkpoints
        self.best: dict[str, Outcome] = {}

    def consider(self, trials: Sequence[Trial]) -> Outcome | None:
        if (outcome := Outcome.read(self._folder, trials)) is None:
            return None
        method = trials[0].method
        rivals = [outcome, self.best[method]] if method in self.best else [outcome]
        *beaten, self.best[method] = sorted(rivals, key=lambda rival: rival.rank(self._metric))
        for loser in beaten:
            self.discard(loser.trials)
        return outcome

    def discard(self, trials: Sequence[Trial]) -> None:
        for run in (self._folder.run(trial.name) for trial in trials):
            if not self._keep and run.checkpoints.exists():
                run.prune(keep_best=False)

"""Ranks settings by their validation scores, averaged over seeds and folds."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Self, TypedDict

from vcc_jax.runs.evaluations import Evaluation
from vcc_jax.sweeps.folder import Folder
from vcc_jax.sweeps.trials import Scores, Trial, Values, score_names
from vcc_jax.training.monitor import Monitor


def metric_values_of(evaluation: Evaluation) -> Scores:
    """As a chosen trial's state holds them, under "test"."""
    return {name: found["value"] for name, found in evaluation.result["metrics"].items()}


class Choice(TypedDict):
    """A method's best setting."""

    setting: int
    values: Values
    validation: Scores  # The means over its trials.
    trials: list[str]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A setting whose trials have all finished. One with fewer seeds is never ranked: it could win by luck."""

    trials: Sequence[Trial]
    values: Values
    scores: Scores

    @classmethod
    def read(cls, folder: Folder, trials: Sequence[Trial]) -> Self | None:
        states = []
        for trial in reversed(trials):  # The last is the likeliest to be unfinished.
            states.append(folder.state(trial.name))
            if states[-1]["state"] != "finished":
                return None
        means: Scores = {}
        for name in score_names(state["scores"] for state in states):
            defined = [score for state in states if (score := state["scores"].get(name)) is not None]
            means[name] = statistics.fmean(defined) if defined else None
        return cls(trials, states[0]["values"], means)

    def rank(self, criterion: Monitor) -> tuple[float, ...]:
        """Of two with the same scores, the earlier setting wins."""
        return *criterion.rank(self.scores), -self.trials[0].setting

    def as_choice(self) -> Choice:
        names = [trial.name for trial in self.trials]
        return Choice(
            setting=self.trials[0].setting, values=self.values, validation=self.scores, trials=names
        )


class Leaders:
    """The best setting seen for each method. A beaten one can never be chosen, so its checkpoints go."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._criterion = folder, folder.record.criterion
        self._keep = folder.record.keep_checkpoints
        self.best: dict[str, Outcome] = {}

    def consider(self, trials: Sequence[Trial]) -> None:
        if (outcome := Outcome.read(self._folder, trials)) is None:
            return
        method = trials[0].method
        if method not in self.best:
            self.best[method] = outcome
            return
        loser, winner = sorted([outcome, self.best[method]], key=lambda rival: rival.rank(self._criterion))
        self.best[method] = winner
        self.discard(loser.trials)

    def discard(self, trials: Sequence[Trial]) -> None:
        for run in (self._folder.run(trial.name) for trial in trials):
            if not self._keep and run.checkpoints.exists():
                run.prune(keep_best=False)

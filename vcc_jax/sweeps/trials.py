"""What is known about a trial. These records are dicts because they are stored, and printed, as JSON."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict, get_args

Ended = Literal["finished", "failed", "pruned", "skipped"]
State = Literal["waiting", "running", "interrupted", Ended]
ENDED, STATES = get_args(Ended), get_args(State)
SCORES = ("auc", "accuracy", "loss")  # Every trial has these.

Scores = dict[str, float | None]  # By metric. One that is undefined for the cases is None.
Values = dict[str, object]  # By config key.
# For each group of varied keys, joined by "+": a place in its list, or a number from its range.
Point = dict[str, float]


def score_names(scores: Iterable[Scores]) -> list[str]:
    """Of all the validation scores that some trial has."""
    names = dict.fromkeys([*SCORES, *(name for own in scores for name in own)])
    return [name for name in names if name != "step"]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One training run. The trials of a setting differ only in seed and fold."""

    name: str
    method: str
    setting: int
    seed: int
    fold: int | None


class _Identity(TypedDict):
    name: str
    method: str
    setting: int
    seed: int
    fold: int | None


class ListedTrial(_Identity):
    values: Values  # Empty in a search, whose values are not known beforehand.


class TrialState(TypedDict, total=False):
    """A trial's file in states/. It gains its keys as the trial goes on."""

    state: State
    worker: int
    point: Point
    values: Values
    seconds: float
    curve: list[float]  # The merit of each validation.
    scores: Scores  # Of the best checkpoint on validation, with its "step".
    test: Scores  # Only a chosen trial has them.
    error: str | None
    crashes: int


class TrialRow(_Identity, TrialState):
    run: Path  # Its run folder.

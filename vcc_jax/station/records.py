"""What the station keeps of a reading."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Review:
    """The reader's answer after seeing the model."""

    label: str
    finished: str
    run: str
    shown: dict[str, dict[str, float]]  # Class probabilities under "alone" and "with_trace", if shown.


@dataclass(frozen=True)
class Reading:
    """The reader's own answer."""

    reader: str
    id: str
    label: str
    finished: str  # ISO 8601, UTC.
    seconds: float
    stays: Sequence[Sequence[float]]  # x and y as fractions, duration, start.
    run: str | None  # The run whose prediction was to follow.
    review: Review | None = None

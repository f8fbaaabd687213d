"""What the station keeps of a reading."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """What holds for a whole folder of readings."""

    classes: Sequence[str]
    secret: str = ""  # From which its images' keys are made. Format 1 has none.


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
    run: str | None  # The run whose prediction was to follow, as a path from the folder of readings.
    review: Review | None = None

"""What the station keeps of a reading."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vcc_jax.tasks.single_label import SingleLabel


@dataclass(frozen=True)
class Setup:
    """What holds for a whole folder of readings."""

    classes: Sequence[str]
    secret: str = ""  # From which its images' keys are made. Format 1 has none.
    task: str = SingleLabel.kind


@dataclass(frozen=True)
class Review:
    """The reader's answer after seeing the model."""

    label: str
    finished: str
    run: str
    shown: dict[str, dict[str, float]]  # Class probabilities under "alone" and "with_trace", if shown.
    decided: dict[str, str] = field(default_factory=dict)  # The model's answers. Format 1 has none.

    def model_answer(self, kind: str) -> str:
        """Empty if this kind of prediction was not shown."""
        probabilities = self.shown.get(kind, {})
        return self.decided.get(kind) or max(probabilities, key=probabilities.__getitem__, default="")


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
    size: Sequence[int] | None = None  # The image's height and width. Format 1 has neither this nor the next.
    image_version: str = ""
    # These two have files of their own.
    saw_model: bool = False
    review: Review | None = None


@dataclass(frozen=True)
class Withdrawal:
    """The owner's decision to leave out a reading or a reader, or to take that back."""

    reader: str
    id: str | None  # None stands for all of the reader's readings.
    is_withdrawn: bool
    time: str

"""One image with its label."""

from dataclasses import dataclass, field
from pathlib import Path

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Case:
    id: str
    image: Path
    label: int
    split: str
    patient: str | None
    domain: str | None
    pixels: str  # A hash of the decoded image.
    has_gaze: bool
    columns: dict[str, str] = field(default_factory=dict, hash=False)  # Names are in lower case.

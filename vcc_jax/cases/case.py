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
    patient: str | None  # In one spelling for all of a data set's cases.
    domain: str | None
    pixels: str  # A hash of the decoded image.
    has_gaze: bool
    columns: dict[str, str] = field(default_factory=dict, hash=False)  # Names are in lower case.
    signature: str = ""  # Close to those of resized or recompressed copies; see signatures.py.
    copy_of: str = ""  # The `pixels` of the first case with a near-identical picture.

    @property
    def picture(self) -> str:
        """The same for all cases of a data set whose pictures are identical or nearly so."""
        return self.copy_of or self.pixels

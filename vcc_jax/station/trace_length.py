"""How long a reader's trace must be before a model may predict with it.

A gaze map is scaled to a peak of 1, so one brief stay becomes as strong as the finding of a whole reading.
A model that never met such a map answers it with confidence, and wrongly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vcc_jax.configuration.schema import DataConfig
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.records.canvas import Frame, fit_gaze

if TYPE_CHECKING:  # A station without a run needs no JAX.
    from vcc_jax.batches.batch import Summary

FAR_SHORTER = 3  # A trace with less than one part in this many of the usual length is not used.
FEWEST_IF_UNCOUNTED = 5
# Stays on one spot make the map of a single stay, however many they are.
FEWEST_PLACES = 5
PLACE_RADIUS = 0.05  # As a fraction of the image.


@dataclass(frozen=True)
class TraceLength:
    fewest_stays: int
    reason: str  # What the model was trained on, as a sentence for the reader.

    @classmethod
    def of_training(cls, summary: "Summary | None", settings: DataConfig) -> "TraceLength":
        """Imported weights have no summary."""
        if summary is None or not summary.mean_map.any():
            return cls(FEWEST_IF_UNCOUNTED, "The run records no traces that the model was trained on.")
        if usual := float(summary.fixation_count_mean):
            return cls(
                math.ceil(usual / FAR_SHORTER),
                f"The model was trained on traces of about {usual:.0f} points.",
            )
        # Heat maps have no points to count, but it takes at least this many to cover their area.
        frame = Frame.of(settings.image_size, settings)
        area_of_one_stay = fit_gaze(Fixations.of([0.5], [0.5]), frame, settings).sum()
        covering = float(summary.mean_map.sum() / area_of_one_stay)
        return cls(
            max(FEWEST_IF_UNCOUNTED, math.ceil(covering / FAR_SHORTER)),
            "The model was trained on heat maps of whole readings.",
        )

    def objection(self, stays: Sequence[Sequence[float]]) -> str | None:
        """Why a trace with these stay points is not used, or None if it is."""
        fewest_places = min(self.fewest_stays, FEWEST_PLACES)
        if len(stays) < self.fewest_stays:
            lack = f"{self.fewest_stays} or more stay points on the image, and has {len(stays)}"
        elif (places := _count_places(stays)) < fewest_places:
            lack = f"stay points in {fewest_places} or more separate places, and has them in {places}"
        else:
            return None
        return f"Your trace is too short to predict with: it needs {lack}. {self.reason}"


def _count_places(stays: Sequence[Sequence[float]]) -> int:
    places: list[tuple[float, float]] = []
    for x, y, *_ in stays:
        if all(math.dist((x, y), place) > PLACE_RADIUS for place in places):
            places.append((x, y))
    return len(places)

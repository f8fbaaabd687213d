"""The stimuli that a tracker's messages name."""

import math
from collections.abc import Iterable

from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.tracks import Showing


def showings_in(
    export: Export, messages: Iterable[tuple[float, str]], otherwise: str | None, *, has_spaces: bool = True
) -> list[Showing]:
    """A stimulus stays from the message that names it until one that names another."""
    onsets: list[tuple[float, str]] = []
    for time, text in sorted(messages):
        name = export.media_in(text.partition("Message:")[2] or text, has_spaces=has_spaces)
        if name and (not onsets or onsets[-1][1] != name):
            onsets.append((time, name))
    if not onsets:
        return [Showing(-math.inf, math.inf, otherwise)]
    ends = [*(time for time, _ in onsets[1:]), math.inf]
    return [Showing(start, end, name) for (start, name), end in zip(onsets, ends, strict=True)]

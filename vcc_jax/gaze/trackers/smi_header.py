"""What SMI's sample and event exports share: the settings above the table, and messages."""

import math
from collections.abc import Iterable

from vcc_jax.gaze.stimuli import media_in
from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.tracks import Showing, Size


def screen_of(export: Export) -> Size | None:
    sides = [int(word) for word in " ".join(export.setting("Calibration Area")).split() if word.isdecimal()]
    return (sides[0], sides[1]) if len(sides) == 2 and min(sides) > 0 else None


def subject_of(export: Export) -> str | None:
    return " ".join(export.setting("Subject")) or None


def showings_in(
    export: Export, messages: Iterable[tuple[float, str]], otherwise: str | None
) -> list[Showing]:
    """A stimulus stays from the message that names it until one that names another."""
    onsets: list[tuple[float, str]] = []
    for time, text in sorted(messages):
        name = media_in(text.partition("Message:")[2] or text, export.hints.stimulus_message, has_spaces=True)
        if name and (not onsets or onsets[-1][1] != name):
            onsets.append((time, name))
    if not onsets:
        return [Showing(-math.inf, math.inf, otherwise)]
    ends = [*(time for time, _ in onsets[1:]), math.inf]
    return [Showing(start, end, name) for (start, name), end in zip(onsets, ends, strict=True)]

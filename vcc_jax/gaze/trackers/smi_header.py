"""What SMI's sample and event exports share: the settings above the table."""

from vcc_jax.gaze.trackers.export import Export
from vcc_jax.gaze.tracks import Size


def screen_of(export: Export) -> Size | None:
    sides = [int(word) for word in " ".join(export.setting("Calibration Area")).split() if word.isdecimal()]
    return (sides[0], sides[1]) if len(sides) == 2 and min(sides) > 0 else None


def subject_of(export: Export) -> str | None:
    return " ".join(export.setting("Subject")) or None

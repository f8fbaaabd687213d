"""Recognises the papers' data sets, beside which alone their figures may stand."""

from collections.abc import Sequence
from typing import NamedTuple


class _Set(NamedTuple):
    classes: set[str] | None  # None where the paper names no labels: any two will do.
    training: int  # With validation.
    test: int


SETS = {
    "SIIM-ACR": _Set({"normal", "pneumothorax"}, 1000, 250),
    "EGD-CXR": _Set({"normal", "chf", "pneumonia"}, 976, 107),
    "TB-Mouse": _Set({"normal", "tb"}, 1000, 2200),
    "AMD-Gaze": _Set(None, 897, 200),
    "DR-Gaze": _Set(None, 820, 200),
}
# Training cases that share a patient or an image with a test case are left out.
MAX_LEFT_OUT = 0.1


def recognise(classes: Sequence[str], training: int, test: int) -> str | None:
    """By class names and split sizes. A part of a set, or another split of it, is not the paper's."""
    for name, known in SETS.items():
        if known.classes is None:
            fits = len(classes) == 2 and training == known.training
        else:
            same_classes = {label.casefold() for label in classes} == known.classes
            fits = same_classes and (1 - MAX_LEFT_OUT) * known.training <= training <= known.training
        if fits and test == known.test:
            return name
    return None

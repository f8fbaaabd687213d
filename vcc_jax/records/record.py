"""A record is a case's image, gaze and mask on the model's canvas."""

from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float32, UInt16


class Record(TypedDict):
    image: UInt16[np.ndarray, "h w 3"]
    gaze: Float32[np.ndarray, "h w"]  # From 0 to 1; all 0 without gaze.
    has_gaze: Bool[np.ndarray, ""]
    inside: Bool[np.ndarray, "h w"]  # The image, without its padding.
    mask: Bool[np.ndarray, "h w"]  # The lesion.
    has_mask: Bool[np.ndarray, ""]
    fixations: Float32[np.ndarray, "n 3"]  # x and y as fractions of the canvas, and the duration.

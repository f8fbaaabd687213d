"""What models and loss terms are given."""

from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Float, Int


@struct.dataclass
class Summary:
    """Facts about the training split, worked out once and stored with the run."""

    class_counts: Float[Array, " classes"]
    mean_map: Float[Array, "h w"]  # The mean of the gaze maps; zero if there are none.
    mean_density: Float[Array, "h w"]  # The same, with each map first scaled to sum to 1.
    fixation_count_mean: Float[Array, ""]
    fixation_count_std: Float[Array, ""]
    negative: Float[Array, " classes"] | None = None  # 1 for a class that means "no finding".


@struct.dataclass
class Batch:
    """A batch, or one device's share of it. Which optional fields are set depends on the kind of input."""

    image: Float[Array, "b h w 3"] | Float[Array, "b patches h w 3"]  # Normalised.
    label: Int[Array, " b"]
    valid: Bool[Array, " b"]  # False for padding.
    has_gaze: Bool[Array, " b"]
    domain: Int[Array, " b"]  # The `domain` column's number, else the case's place in the training split.
    # The columns of labels.csv that `input.columns` names; NaN where a cell is empty.
    columns: dict[str, Float[Array, " b"]] = struct.field(default_factory=dict)
    gaze: Float[Array, "b h w"] | None = None  # y_soft, from 0 to 1.
    inside: Bool[Array, "b h w"] | None = None  # The picture, without its padding.
    # x and y as fractions of the canvas, and duration. Unused rows have duration 0.
    fixations: Float[Array, "b f 3"] | None = None
    patch_valid: Bool[Array, "b patches"] | None = None  # False for a bag's padding.
    windows: Int[Array, "b patches 3"] | None = None  # Top, left and side on the canvas.
    surround: Float[Array, "b patches h w 3"] | None = None  # Windows of twice the side, on the same centres.
    full_bags: bool = struct.field(pytree_node=False, default=False)  # True if no bag can hold padding.
    summary: Summary | None = None


Outputs = dict[str, Any]

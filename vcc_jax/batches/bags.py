"""Bags of patches. Windows are cut from the cached canvas on the host, and resized on the device."""

import dataclasses
from typing import Annotated, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vcc_jax.batches.examples import DeviceExamples, Example
from vcc_jax.batches.inputs import Input, InputFields
from vcc_jax.configuration.limits import Side, one_of, whole
from vcc_jax.errors import UserError
from vcc_jax.gaze.heatmaps import best_windows, cut, grid_corners, sliding_corners
from vcc_jax.ops.maps import resize_squares
from vcc_jax.records.canvas import Record

DISPLAY = 800  # The longer side of the display that `input.window` is measured on, in pixels.
MAX_PATCHES = 1024


@dataclasses.dataclass(frozen=True)
class BagInput(Input):
    """The `patches` windows with the most gaze or, with `selection="grid"`, every tile of the image."""

    canvas: tuple[int, int]
    selection: Annotated[str, one_of("gaze", "grid")] = "gaze"
    patches: Annotated[int, whole(1, MAX_PATCHES)] = 10
    window: Annotated[int, whole(2, DISPLAY)] = 200
    patch_size: Side = 224
    shuffle: bool = True
    surround: bool = False  # Also gives the window of twice the side around each.

    gaze_advice: ClassVar[str] = "use grid bags, which need no gaze (train with input.selection=grid)"

    def __post_init__(self) -> None:
        if not 2 <= self.side <= min(self.canvas):
            raise UserError(
                f"input.window={self.window} of {DISPLAY} is {self.side} px on a canvas of "
                f"{self.canvas[0]} x {self.canvas[1]} (data.image_size). It must be 2 px or more, and fit."
            )
        if self.bag_size > MAX_PATCHES:
            key = "Lower input.patches" if self.needs_gaze() else "Raise input.window"
            raise UserError(
                f"A bag would have {self.bag_size:,} patches; the limit is {MAX_PATCHES:,}. {key}."
            )

    @property
    def side(self) -> int:
        """A window's side on the canvas. It is even, so that the stride and the centre are whole pixels."""
        return 2 * round(self.window * max(self.canvas) / DISPLAY / 2)

    @property
    def bag_size(self) -> int:
        """The number of patches in a bag, with its padding."""
        return self.patches if self.needs_gaze() else len(grid_corners(self.canvas, self.side))

    @property
    def shuffled_patches(self) -> int:
        return self.bag_size if self.shuffle else 0

    def needs_gaze(self) -> bool:
        return self.selection == "gaze"

    def _corners(self, record: Record) -> np.ndarray:
        if self.needs_gaze():
            if not record["has_gaze"]:
                raise UserError(f"An image has no gaze on it. Give its gaze, or {self.gaze_advice}.")
            return best_windows(record["gaze"], self.side, self.patches)
        tiles = grid_corners(self.canvas, self.side)
        return tiles[cut(record["inside"], tiles, self.side).any((1, 2))]

    def example(self, record: Record) -> Example:
        corners = self._corners(record)
        margin = self.side // 2 if self.surround else 0
        places = np.arange(self.bag_size)
        valid = places < len(corners)
        # Padding repeats the first window, so that it is finite wherever real patches are.
        corners = corners[np.where(valid, places, 0)]
        return {
            "pixels": cut(record["image"], corners - margin, self.side + 2 * margin),
            "windows": np.column_stack([corners, np.full(len(corners), self.side)]).astype(np.int32),
            "patch_valid": valid,
            "has_gaze": record["has_gaze"],
            "mask": cut(record["mask"], corners, self.side),
            "has_mask": record["has_mask"],
        }

    def fields(self, examples: DeviceExamples, dtype: jnp.dtype) -> InputFields:
        pixels = examples["pixels"]
        fields: InputFields = {
            "windows": examples["windows"],
            "patch_valid": examples["patch_valid"],
            "full_bags": self.needs_gaze() and self.patches <= len(sliding_corners(self.canvas, self.side)),
        }
        if self.surround:
            fields["surround"] = self._resized(self.to_unit(pixels, dtype))
            middle = slice(self.side // 2, self.side // 2 + self.side)
            pixels = pixels[:, :, middle, middle]
        fields["image"] = self._resized(self.to_unit(pixels, dtype))
        fields["mask"] = self._resized(examples["mask"][..., None].astype(dtype))[..., 0] > 0.5
        return fields

    def _resized(self, windows: Float[Array, "b n side side c"]) -> Float[Array, "b n size size c"]:
        return resize_squares(windows, self.patch_size)

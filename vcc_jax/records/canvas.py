"""An image with its gaze and mask on the model's canvas, the same for training and prediction."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, UInt16
from PIL import Image

from vcc_jax.configuration.data_settings import settle
from vcc_jax.errors import UserError
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.gaze.heatmaps import HeatMap, scale_to_peak, soft_map
from vcc_jax.imaging import overlays
from vcc_jax.imaging.decoded import WHITE, Levels, Picture, quantise, without_equal_channels
from vcc_jax.imaging.overlays import Mask, Size
from vcc_jax.imaging.reading import read_picture
from vcc_jax.imaging.scaling import Scaling
from vcc_jax.records.record import Record

Gaze: TypeAlias = Fixations | HeatMap


@dataclass(frozen=True)
class Frame:
    """Where an image lies on the canvas. Sizes are (height, width)."""

    image: Size
    canvas: Size
    content: Size  # The resized image, without padding.

    @classmethod
    def of(cls, image_size: tuple[int, ...], settings: Any) -> "Frame":
        settings = settle(settings)
        (height, width), canvas = image_size[:2], settings.image_size
        scale = min(canvas[0] / height, canvas[1] / width)
        fitted = max(1, round(height * scale)), max(1, round(width * scale))
        return cls((height, width), canvas, canvas if settings.resize == "stretch" else fitted)

    @property
    def box(self) -> tuple[slice, slice]:
        """The canvas's rows and columns that the image fills."""
        top, left = ((outer - inner) // 2 for outer, inner in zip(self.canvas, self.content, strict=True))
        return slice(top, top + self.content[0]), slice(left, left + self.content[1])

    def to_canvas(self, x: Any, y: Any) -> tuple[Any, Any]:
        """From fractions of the image to fractions of the canvas."""
        rows, columns = self.box
        return (columns.start + x * self.content[1]) / self.canvas[1], (
            rows.start + y * self.content[0]
        ) / self.canvas[0]

    def to_image(self, x: Any, y: Any) -> tuple[Any, Any]:
        """From fractions of the canvas to fractions of the image."""
        rows, columns = self.box
        return (x * self.canvas[1] - columns.start) / self.content[1], (
            y * self.canvas[0] - rows.start
        ) / self.content[0]

    def pad(self, content: np.ndarray) -> np.ndarray:
        canvas = np.zeros(self.canvas + content.shape[2:], content.dtype)
        canvas[self.box] = content
        return canvas

    def map_to_image(self, values: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "h w"]:
        """A map over the canvas, at any resolution, cut to the image and brought to its size."""
        return resize(resize(values, self.canvas)[self.box], self.image)


def resize(
    values: np.ndarray, size: Size, method: Image.Resampling = Image.Resampling.BILINEAR
) -> Float[np.ndarray, "h w"]:
    """One channel as float32; shrinking averages over the pixels rather than skipping them."""
    values = np.ascontiguousarray(values, np.float32)
    return values if values.shape == size else np.asarray(Image.fromarray(values).resize(size[::-1], method))


def fit_image(levels: Levels, frame: Frame) -> UInt16[np.ndarray, "h w c"]:
    """The image at the size of the frame's content; grey stays one channel."""
    scale = np.float32(WHITE // np.iinfo(levels.dtype).max)
    channels = [
        resize(channel * scale, frame.content)
        for channel in np.moveaxis(without_equal_channels(levels), 2, 0)
    ]
    return np.rint(np.stack(channels, axis=2)).astype(np.uint16)


def fit_mask(mask: Mask, frame: Frame) -> Mask:
    covered = resize(mask, frame.content, Image.Resampling.BOX)
    # A lesion smaller than a pixel keeps the pixel that it covers most.
    return (covered >= min(0.5, covered.max())) & (covered > 0)


def fit_gaze(gaze: Gaze, frame: Frame, settings: Any) -> HeatMap:
    """y_soft at the size of the frame's content."""
    if not isinstance(gaze, Fixations):
        return scale_to_peak(resize(gaze, frame.content))
    settings = settle(settings)
    sigma = settings.gaze_sigma * max(frame.image) * np.divide(frame.content, frame.image)
    return soft_map(gaze, frame.content, (sigma[0], sigma[1]), settings.gaze_cutoff)


def assemble(
    frame: Frame,
    image: UInt16[np.ndarray, "h w c"],
    gaze: HeatMap | None,
    mask: Mask | None,
    fixations: Fixations | None,
) -> Record:
    """Pads the fitted parts to the canvas."""
    colour = np.zeros((*frame.canvas, 3), np.uint16)
    if image.shape[2] == 3:
        colour[frame.box] = image
    else:
        for channel in range(3):  # Several times as fast as broadcasting over the last axis.
            colour[(*frame.box, channel)] = image[..., 0]
    points = fixations.usable() if fixations is not None else Fixations.of([], [])
    return {
        "image": colour,
        "gaze": np.zeros(frame.canvas, np.float32) if gaze is None else frame.pad(gaze),
        "has_gaze": np.array(gaze is not None and gaze.max() > 0),
        "inside": frame.pad(np.ones(frame.content, bool)),
        "mask": np.zeros(frame.canvas, bool) if mask is None else frame.pad(mask),
        "has_mask": np.array(mask is not None and mask.any()),
        "fixations": np.stack([*frame.to_canvas(points.x, points.y), points.weight], axis=1).astype(
            np.float32
        ),
    }


def as_picture(image: Path | str | np.ndarray, settings: Any = None) -> Picture:
    """A file, or an array (h, w), (h, w, 1) or (h, w, 3) of uint8, uint16 or floats from 0 to 1.

    Grey uint16 values are scaled by the bit depth, as those of a 16-bit file are.
    """
    if isinstance(image, str | Path):
        return read_picture(Path(image), settle(settings).bit_depth)
    values = np.asarray(image)
    if values.ndim not in (2, 3) or values.shape[2:] not in ((), (1,), (3,)) or not values.size:
        raise UserError(
            f"An image must have the shape (height, width) or (height, width, 1 or 3), not {values.shape}."
        )
    if values.dtype.type is np.uint16:
        levels = without_equal_channels(np.atleast_3d(values.astype(np.uint16, copy=False)))
        if levels.shape[2] == 3:
            return Picture(levels)
        levels, own_bits = Scaling("The uint16 array", settle(settings).bit_depth).levels(levels)
        return Picture(levels, inferred_bits=own_bits)
    if values.dtype != np.uint8:
        if values.dtype.kind != "f" or not (values.min() >= 0 and values.max() <= 1):
            raise UserError(
                f"An image must be uint8, uint16, or floats from 0 to 1; this {values.dtype} array is not."
            )
        values = quantise(values.astype(np.promote_types(values.dtype, np.float32), copy=False))
    return Picture(np.atleast_3d(values))


def make_record(
    image: Path | np.ndarray | Picture,
    settings: Any,
    gaze: Gaze | None = None,
    mask: Path | Mask | None = None,
) -> Record:
    """Puts an image on the canvas. A heat map or a mask covers the upright image, at any resolution."""
    settings = settle(settings)
    picture = image if isinstance(image, Picture) else as_picture(image, settings)
    frame = Frame.of(picture.size, settings)
    if isinstance(mask, str | Path):
        path, mask = mask, overlays.read_mask(Path(mask), picture.size, picture.orientation)
        overlays.check_fit(path, (mask.shape[0], mask.shape[1]), picture.size, 1)
    if not isinstance(gaze, Fixations | None):
        gaze = np.asarray(gaze, np.float32)
        if gaze.ndim != 2 or not gaze.size or not (np.isfinite(gaze) & (gaze >= 0)).all():
            raise UserError("A heat map must have the shape (height, width) and finite values of 0 or more.")
    return assemble(
        frame,
        fit_image(picture.levels, frame),
        None if gaze is None else fit_gaze(gaze, frame, settings),
        None if mask is None else fit_mask(np.asarray(mask) > 0, frame),
        gaze if isinstance(gaze, Fixations) else None,
    )

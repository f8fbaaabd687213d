"""From positions on the screen to fractions of the image."""

from dataclasses import dataclass, replace

import numpy as np

from vcc_jax.errors import UserError, choose
from vcc_jax.gaze.spellings import IMAGE_FRACTIONS, IMAGE_PIXELS
from vcc_jax.gaze.tracks import Anchor, Box, Size, Track

SHOWN = ("fit", "stretch", "actual")
ORIGINS = ("top-left", "bottom-left", "centre")


@dataclass(frozen=True)
class Geometry:
    """Where images were on the screen, for exports that do not say. Sizes are pixels."""

    screen: Size | None = None
    image_box: Box | None = None
    shown: str | None = None
    ignore_file_position: bool = False

    def __post_init__(self) -> None:
        if self.shown is not None:
            choose(dict.fromkeys(SHOWN), self.shown, "way of showing an image")
        if self.shown and self.image_box:
            raise UserError("--shown and --image-box both say where the image was. Give one.")
        check_size(self.screen, "--screen")
        if self.image_box:
            check_size((self.image_box.width, self.image_box.height), "--image-box")

    @property
    def is_given(self) -> bool:
        return bool(self.shown or self.image_box)

    def own_box(self, track: Track) -> Box | None:
        return track.place if isinstance(track.place, Box) and not self.ignore_file_position else None


def check_size(size: Size | None, option: str) -> None:
    if size is not None and not all(0 < side < np.inf for side in size):
        raise UserError(f"{option} needs a width and a height above 0, not {size[0]:g} and {size[1]:g}.")


def from_top_left(track: Track, origin: str | None) -> Track:
    """The other origins have y pointing up."""
    if origin in (None, "top-left"):
        return track
    size = (1.0, 1.0) if track.units.endswith("fractions") else track.screen
    if size is None:
        raise UserError(f"Pixels from the origin {origin} need --screen, the size of their frame.")
    if origin == "centre":
        return replace(track, x=track.x + size[0] / 2, y=size[1] / 2 - track.y)
    return replace(track, y=size[1] - track.y)


def to_image(track: Track, geometry: Geometry, image_size: Size | None) -> Track:
    """The track in fractions of its image, or unchanged if nothing says where that was."""
    if track.units.startswith("image") and geometry.ignore_file_position:
        raise UserError(
            "positions are given on the image only, so --ignore-file-position cannot be honoured. "
            "Export them in screen pixels."
        )
    if track.units == IMAGE_PIXELS and image_size:
        return _within(track, Box(0, 0, *image_size))
    box = geometry.own_box(track)
    if track.units.startswith("image") or not (box or geometry.is_given):
        return track
    if track.units.startswith("camera"):
        raise UserError(
            "gaze is relative to a head-worn camera, so no fixed geometry puts it on an image. "
            "Export it mapped to a surface or a reference image."
        )
    in_fractions = track.units.endswith("fractions")
    if not box and geometry.shown == "stretch" and in_fractions:
        return replace(track, units=IMAGE_FRACTIONS)
    box = box or geometry.image_box or _shown_box(track, geometry, image_size)
    if in_fractions:
        width, height = _screen(track)
        box = Box(box.left / width, box.top / height, box.width / width, box.height / height)
    return _within(track, box)


def _within(track: Track, box: Box) -> Track:
    x, y = (track.x - box.left) / box.width, (track.y - box.top) / box.height
    return replace(track, x=x, y=y, units=IMAGE_FRACTIONS)


def _screen(track: Track) -> Size:
    if track.screen is None:
        raise UserError("the file does not give the screen's size. Add --screen, such as --screen 1920x1080.")
    return track.screen


def _shown_box(track: Track, geometry: Geometry, image_size: Size | None) -> Box:
    if geometry.shown == "stretch":
        return Box(0, 0, *_screen(track))
    if image_size is None:
        raise UserError(f"--shown {geometry.shown} needs each image's size. Add --data or --image-size.")
    width, height = image_size
    if geometry.shown == "actual" and isinstance(track.place, Anchor) and not geometry.ignore_file_position:
        x, y, share = track.place
        return Box(x - share * width, y - share * height, width, height)
    across, down = _screen(track)
    scale = min(across / width, down / height) if geometry.shown == "fit" else 1
    return Box((across - scale * width) / 2, (down - scale * height) / 2, scale * width, scale * height)

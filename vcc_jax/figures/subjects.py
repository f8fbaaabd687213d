"""The images that figures are about, each with whatever gaze, mask and label is known."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from vcc_jax.cases.catalogue import Catalogue, Sources, read_catalogue
from vcc_jax.configuration.data_settings import Settings
from vcc_jax.errors import UserError
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.gaze.heatmaps import HeatMap
from vcc_jax.imaging import overlays
from vcc_jax.imaging.decoded import Picture
from vcc_jax.imaging.overlays import Mask, Size
from vcc_jax.imaging.reading import image_id, read_picture
from vcc_jax.records.canvas import Frame, Gaze, fit_gaze, fit_image, fit_mask

SHOWN_SIDE = 640  # More than a panel has pixels.


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`pixels`, `heat` and `mask` cover the image, reduced to SHOWN_SIDE."""

    name: str
    path: Path
    size: Size
    pixels: UInt8[np.ndarray, "h w c"]
    gaze: Gaze | None = None
    heat: HeatMap | None = None
    mask: Mask | None = None
    label: str | None = None
    bit_depth: int | None = None  # With which it was read.


class DataFolder:
    """Finds an image's case by its pixels, so that a copy elsewhere is found too."""

    def __init__(self, data: Path, settings: Settings, classes: Sequence[str]) -> None:
        self.path = data
        self.catalogue: Catalogue = read_catalogue(data, settings, classes=classes, make_splits=False)
        self.catalogue.problems.stop_on_errors(data)

    def find(self, path: Path, picture: Picture) -> tuple[Sources, str]:
        """The case's files and its label."""
        digest = picture.digest()
        twins = [case for case in self.catalogue.listed if case.pixels == digest]
        if not twins:
            raise UserError(f"{path} is not among the images of {self.path}. Leave out --data, or the image.")
        case = next((case for case in twins if case.image.samefile(path)), twins[0])
        return self.catalogue.sources[case.id], self.catalogue.classes[case.label]


def _gaze_of(source: Sources) -> Gaze | None:
    if source.has_gaze and source.entry.gaze_map and not source.has_fixations:
        return overlays.read_heat_map(source.entry.gaze_map, source.image.size, source.image.orientation)
    return source.fixations


def read_subject(
    path: Path,
    settings: Settings,
    gaze: Gaze | None = None,
    mask: Path | None = None,
    data: DataFolder | None = None,
) -> Subject:
    """`gaze` and `mask` win over those of the data folder."""
    picture = read_picture(path, settings.bit_depth)
    name, label, lesion = image_id(path), None, None
    if mask is not None:
        lesion = overlays.read_mask(mask, picture.size, picture.orientation)
        overlays.check_fit(mask, (lesion.shape[0], lesion.shape[1]), picture.size, 1)
    if data is not None:
        source, label = data.find(path, picture)
        name = source.entry.id
        if gaze is None:
            gaze = _gaze_of(source)
        if lesion is None and source.entry.mask is not None:
            lesion = overlays.read_mask(source.entry.mask, picture.size, picture.orientation)
    if isinstance(gaze, Fixations):
        usable = gaze.usable()
        gaze = usable if len(usable) else None
    elif gaze is not None and not gaze.any():
        gaze = None

    frame = Frame.of(picture.size, {"image_size": min(SHOWN_SIDE, max(picture.size))})
    pixels = np.rint(fit_image(picture.levels, frame) / 257).astype(np.uint8)
    heat = None if gaze is None else fit_gaze(gaze, frame, settings)
    outline = fit_mask(lesion, frame) if lesion is not None and lesion.any() else None
    return Subject(name, path, picture.size, pixels, gaze, heat, outline, label, settings.bit_depth)

"""The images and the gaze that a user gives for prediction, as two lists of one length."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from vcc_jax.cases.gaze_join import read_gaze
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.gaze.heatmaps import Gaze
from vcc_jax.imaging.reading import list_images

Image: TypeAlias = str | Path | np.ndarray
GivenGaze: TypeAlias = str | Path | Sequence[Gaze | None] | None


def expand_images(images: Image | Sequence[Image]) -> list[Path | np.ndarray]:
    """In the order given, with each folder replaced by the images in it. An array of four axes is a stack."""
    if isinstance(images, str | Path) or (isinstance(images, np.ndarray) and images.ndim < 4):
        images = [images]
    found: list[Path | np.ndarray] = []
    for image in images:
        if isinstance(image, np.ndarray):
            found.append(image)
        else:
            found += _files_at(local_path(str(image)))
    return found


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := list_images(path):
        return files
    raise UserError(f"{path} holds no images.")


def image_names(images: Sequence[Path | np.ndarray]) -> list[str]:
    return [str(image) if isinstance(image, Path) else f"array {place}" for place, image in enumerate(images)]


def gaze_of_each(
    images: Sequence[Path | np.ndarray], gaze: GivenGaze, data: DataConfig
) -> Sequence[Gaze | None]:
    if gaze is None:
        return [None] * len(images)
    if isinstance(gaze, str | Path):
        paths = [image for image in images if isinstance(image, Path)]
        if len(paths) < len(images):
            raise UserError("A gaze file is joined by file name. With arrays, give a list of Fixations.")
        return read_gaze(local_path(gaze), paths, data)
    if len(gaze) != len(images):
        raise UserError(f"There are {len(images)} images, but gaze for {len(gaze)}.")
    return gaze

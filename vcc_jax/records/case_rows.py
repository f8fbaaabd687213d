"""What the cache holds of a case: its image, mask and gaze map at the size that they have on the canvas."""

import functools
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np
from tensorflow_datasets.core.features import FeaturesDict, Tensor

from vcc_jax.cases.case import Case
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.parallel import map_with_progress
from vcc_jax.records.canvas import Frame, fit_gaze, fit_image, fit_mask
from vcc_jax.records.store import Maker, Row, RowKind, StoredRows, cached_rows

_IMAGE = Tensor(shape=(None, None, None), dtype=np.uint16, encoding="bytes")
_MASK = Tensor(shape=(None, None), dtype=np.bool_, encoding="zlib")
_GAZE_MAP = Tensor(shape=(None, None), dtype=np.float32, encoding="bytes")

_IMAGES = RowKind("images", FeaturesDict({"image": _IMAGE, "mask": _MASK}))
# Gaze is stored apart from the images, so that another sigma or reader decodes no image again.
_GAZE = RowKind("gaze", FeaturesDict({"gaze": _GAZE_MAP}))


def image_rows(cases: Sequence[Case], settings: DataConfig, bit_depth: int | None) -> StoredRows:
    """By the cases' ids."""
    contents = {case.id: (case.pixels, case.mask_identity()) for case in cases}
    make = _maker(functools.partial(_image_row, settings, bit_depth), cases, "images")
    return cached_rows(_IMAGES, (settings.image_size, settings.resize), contents, make)


def gaze_rows(cases: Sequence[Case], settings: DataConfig) -> StoredRows:
    """By the ids of cases that have gaze."""
    recipe = settings.image_size, settings.resize, settings.gaze_sigma, settings.gaze_cutoff
    contents = {case.id: (case.size, case.gaze_identity()) for case in cases}
    return cached_rows(_GAZE, recipe, contents, _maker(functools.partial(_gaze_row, settings), cases, "gaze"))


def _maker(make_row: Callable[[Case], Row], cases: Sequence[Case], what: str) -> Maker:
    return functools.partial(_make_rows, make_row, {case.id: case for case in cases}, what)


def _make_rows(
    make_row: Callable[[Case], Row], cases: Mapping[str, Case], what: str, ids: Sequence[str]
) -> Generator[Row, None, None]:
    return map_with_progress(make_row, [cases[name] for name in ids], f"Preparing {what}")


def _image_row(settings: DataConfig, bit_depth: int | None, case: Case) -> Row:
    frame = Frame.of(case.size, settings)
    image = case.read_image(bit_depth)
    mask = case.read_mask()
    return {
        "image": fit_image(image.levels, frame),
        "mask": np.zeros((1, 1), bool) if mask is None else fit_mask(mask, frame),
    }


def _gaze_row(settings: DataConfig, case: Case) -> Row:
    gaze = case.read_gaze()
    assert gaze is not None, "only cases with gaze are stored"
    return {"gaze": fit_gaze(gaze, Frame.of(case.size, settings), settings)}

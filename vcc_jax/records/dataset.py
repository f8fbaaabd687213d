"""A data folder as cases and records, ready for training or evaluation."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from vcc_jax.cases.case import SPLITS, Case
from vcc_jax.cases.catalogue import Catalogue, Sources, read_catalogue
from vcc_jax.cases.data_warnings import find_hazards
from vcc_jax.cases.file_facts import Facts
from vcc_jax.cases.labels import positive_index
from vcc_jax.configuration.data_settings import Settings, settle
from vcc_jax.errors import UserError, choose
from vcc_jax.files import local_path
from vcc_jax.gaze.fixations import Fixations
from vcc_jax.imaging import overlays
from vcc_jax.imaging.decoded import Picture
from vcc_jax.imaging.reading import read_overlay, read_picture
from vcc_jax.records import canvas as records
from vcc_jax.records.canvas import Frame, Record

__all__ = ["Case", "Dataset", "open_dataset"]

logger = logging.getLogger(__name__)
_WARNINGS_SHOWN = 20


class Dataset:
    """Cases sorted by id. `dataset[i]` reads the record of `cases[i]` from the cache, from any thread."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        from vcc_jax.records.store import cached_source  # TFDS is slow to import.

        self.catalogue = catalogue
        self.cases: list[Case] = catalogue.cases
        self.classes: tuple[str, ...] = catalogue.classes
        self.positive: int | None = positive_index(self.classes, settings)
        self.fingerprint: dict[str, str] = catalogue.fingerprint()
        self.bit_depth: int | None = catalogue.bit_depth  # None if no image needs one and none was set.
        self._settings = settings
        self._sources = [catalogue.sources[case.id] for case in self.cases]

        # Gaze is stored apart from the images, so that another sigma or reader decodes no image again.
        # Cases that are left out are stored too, so that other splits share the cache.
        stored = [catalogue.sources[case.id] for case in catalogue.listed]
        gazed = [source for source in stored if source.has_gaze]
        self._image_rows = {source.entry.id: row for row, source in enumerate(stored)}
        self._gaze_rows = {source.entry.id: row for row, source in enumerate(gazed)}
        canvas = settings.image_size, settings.resize
        contents: list[Any] = [canvas, *((source.image.pixels, source.mask_content()) for source in stored)]
        self._images = cached_source("images", contents, stored, self._image_example)
        contents = [canvas, settings.gaze_sigma, settings.gaze_cutoff]
        contents += [(source.image.size, source.gaze_content()) for source in gazed]
        self._gaze = cached_source("gaze", contents, gazed, self._gaze_example) if gazed else ()

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} cases, classes={self.classes})"

    def __getitem__(self, index: int) -> Record:
        source = self._sources[index]
        stored = self._images[self._image_rows[source.entry.id]]
        row = self._gaze_rows.get(source.entry.id)
        gaze = None if row is None else self._gaze[row]["gaze"]
        mask = None if source.entry.mask is None else stored["mask"]
        return records.assemble(self.frame(index), stored["image"], gaze, mask, source.fixations)

    def indices(self, split: str) -> Int[np.ndarray, " n"]:
        """The positions of a split's cases: train, validation, test or all."""
        wanted = choose({"all": SPLITS, **{name: (name,) for name in SPLITS}}, split, "split")
        return np.flatnonzero([case.split in wanted for case in self.cases])

    def frame(self, index: int) -> Frame:
        return Frame.of(self._sources[index].image.size, self._settings)

    def has_mask(self, index: int) -> bool:
        """Whether the case has a lesion marked. Nothing is read for a case without a mask."""
        return self._sources[index].entry.mask is not None and bool(self[index]["has_mask"])

    def fixations(self, index: int) -> Fixations | None:
        """The case's fixations as fractions of its image, in the file's order."""
        return self._sources[index].fixations

    def reader_maps(self, index: int) -> Float[np.ndarray, "readers h w"]:
        """y_soft on the canvas for each reader by name; a heat-map image counts as one reader."""
        source, frame = self._sources[index], self.frame(index)
        readers = source.fixations.usable().by_reader() if source.fixations is not None else {}
        if len(readers) > 1:
            return np.stack(
                [frame.pad(records.fit_gaze(own, frame, self._settings)) for own in readers.values()]
            )
        if source.has_gaze:
            return frame.pad(self._gaze[self._gaze_rows[source.entry.id]]["gaze"])[None]
        return np.zeros((0, *frame.canvas), np.float32)

    def _image_example(self, source: Sources) -> dict[str, np.ndarray]:
        entry, frame = source.entry, Frame.of(source.image.size, self._settings)
        picture = _unchanged(read_picture(entry.image, self.bit_depth), entry.image, source.image)
        mask = np.zeros((1, 1), bool)
        if isinstance(entry.mask, overlays.RunLengths):
            mask = records.fit_mask(entry.mask.decode(), frame)
        elif entry.mask and source.mask:
            mask = overlays.mask_of(_unchanged(read_overlay(entry.mask), entry.mask, source.mask))
            mask = records.fit_mask(overlays.upright(mask, picture.size, picture.orientation), frame)
        return {"image": records.fit_image(picture.levels, frame), "mask": mask}

    def _gaze_example(self, source: Sources) -> dict[str, np.ndarray]:
        path, image = source.entry.gaze_map, source.image
        gaze: Any = source.fixations
        if not source.has_fixations and path and source.gaze_map:
            gaze = overlays.heat_map_of(_unchanged(read_overlay(path), path, source.gaze_map), path)
            gaze = overlays.upright(gaze, image.size, image.orientation)
        return {"gaze": records.fit_gaze(gaze, Frame.of(image.size, self._settings), self._settings)}


def _unchanged(picture: Picture, path: Path, facts: Facts) -> Picture:
    if picture.digest() != facts.pixels:
        raise UserError(f"{path} changed while the data was being prepared. Run the command again.")
    return picture


def open_dataset(
    data: Path,
    settings: Any = None,
    *,
    classes: Sequence[str] | None = None,
    make_splits: bool = True,
) -> Dataset:
    """Checks a data folder, and builds its records unless the cache has them. `settings` is `config.data`.

    For a trained run, give its `classes`, to which labels then map by name. With `make_splits=False`,
    a case without a split is a test case.
    """
    data, settings = local_path(data), settle(settings)
    catalogue = read_catalogue(data, settings, classes=classes, make_splits=make_splits)
    problems = catalogue.problems
    problems.stop_on_errors(data)
    for note in problems.notes:
        logger.info(note)
    if classes is None:
        problems.warnings += find_hazards(catalogue)
    for warning in problems.warnings[:_WARNINGS_SHOWN]:
        logger.warning(f"Warning: {warning}")
    if len(problems.warnings) > _WARNINGS_SHOWN:
        logger.warning(f"`vcc data check` lists {len(problems.warnings) - _WARNINGS_SHOWN:,} more warnings.")
    return Dataset(catalogue, settings)

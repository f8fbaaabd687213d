"""Joins gaze to images by id."""

import logging
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from vcc_jax.cases.problems import some
from vcc_jax.configuration.data_settings import settle
from vcc_jax.errors import UserError, suggest
from vcc_jax.files import local_path
from vcc_jax.gaze.fixations import Fixations, FixationTable, read_fixations
from vcc_jax.imaging import overlays
from vcc_jax.imaging.reading import image_id, is_image, read_picture
from vcc_jax.records.canvas import Gaze

logger = logging.getLogger(__name__)


def match_ids(table: FixationTable, ids: Collection[str]) -> dict[str, str]:
    """The case that each of the table's ids names: itself, or the same with a folder or an image suffix."""
    known = {unicodedata.normalize("NFC", name): name for name in ids}
    matches = {}
    for name in table.by_id:
        plain = unicodedata.normalize("NFC", name).replace("\\", "/")
        bare = plain.rpartition("/")[0] + "/" + image_id(plain)
        if found := next((known[key] for key in (plain, bare, image_id(plain)) if key in known), None):
            matches[name] = found
    return matches


def join_fixations(
    table: FixationTable, matches: Mapping[str, str], sizes: Mapping[str, tuple[int, int]]
) -> dict[str, Fixations]:
    """Each case's fixations as fractions. `sizes` has (height, width) where gaze is in pixels."""
    parts: dict[str, list[Fixations]] = {}
    for name, case in matches.items():
        own = table.by_id[name]
        parts.setdefault(case, []).append(own.in_fractions(*sizes[case]) if name in table.in_pixels else own)
    return {case: Fixations.join(own) for case, own in parts.items()}


def check_readers(table: FixationTable, readers: Collection[str]) -> None:
    known = {name for own in table.by_id.values() for name in own.reader} if readers else set()
    for name in readers:
        if name not in known:
            hint = suggest(name, known) if known - {""} else "It has no reader column."
            raise UserError(f"data.readers names {name!r}, who is not in {table.path}. {hint}")


def no_match(table: FixationTable, ids: Collection[str]) -> str:
    return (
        f"No id in {table.path} belongs to an image: it has {some(map(repr, table.by_id), 3)}, "
        f"and the images are {some(map(repr, ids), 3)}."
    )


def read_gaze(file: Path, images: Sequence[Path], settings: Any = None) -> list[Gaze | None]:
    """Each image's fixations or heat map, or None, from a fixation table or one heat-map image.

    The table is joined by id, which is the image's name without its suffix. One image needs no id column.
    `data.readers` is not applied: it chooses among a training set's readers, and these may be others.
    An image that cannot be decoded gets no gaze in pixels; whoever goes on to read it reports it.
    """
    file, settings = local_path(file), settle(settings)
    if is_image(file):
        if len(images) != 1:
            raise UserError(
                f"{file} is a heat map, which fits one image, not {len(images)}. Give a fixation table."
            )
        picture = read_picture(images[0])
        heat = overlays.read_heat_map(file, picture.size, picture.orientation)
        overlays.check_fit(file, (heat.shape[0], heat.shape[1]), picture.size, 1)
        return [heat]
    table = read_fixations(file, settings.gaze_units, need_id=len(images) > 1)
    if not table.by_id:
        raise UserError(f"{file} has no fixations.")
    ids = [image_id(path) for path in images]
    matches = {"": ids[0]} if "" in table.by_id else match_ids(table, ids)
    if not matches:
        raise UserError(no_match(table, ids))
    paths: dict[str, Path] = {}
    for name, path in zip(ids, map(Path, images), strict=True):
        if paths.setdefault(name, path).resolve() != path.resolve() and name in matches.values():
            raise UserError(
                f"{paths[name]} and {path} both have the id {name!r}, so {file} cannot tell them apart."
            )
    sizes = {}
    for name, case in list(matches.items()):
        if name in table.in_pixels:
            try:
                sizes[case] = read_picture(paths[case]).size
            except UserError:
                del matches[name]
    joined = join_fixations(table, matches, sizes)
    for note in table.notes:
        logger.info(note)
    if off := sum(int((~own.on_image).sum()) for own in joined.values()):
        logger.warning(
            f"{off:,} of {sum(map(len, joined.values())):,} fixations lie off the image and are left out."
        )
    return [joined.get(name) for name in ids]

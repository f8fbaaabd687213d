"""What a layout's files say, before any image is opened."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vcc_jax.cases.problems import Problems
from vcc_jax.errors import UserError, some
from vcc_jax.gaze.fixations import FixationTable
from vcc_jax.imaging.overlays import RunLengths
from vcc_jax.imaging.reading import image_id, list_images

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass
class Entry:
    """One image as the layout lists it. It becomes a `Case` when its label and files have been checked."""

    id: str
    image: Path
    where: str  # For messages: the file and line that list it.
    columns: dict[str, str]  # With label, and patient and domain where known.
    split: str = ""
    mask: Path | RunLengths | None = None
    gaze_map: Path | None = None


@dataclass
class Listing:
    layout: str
    source: Path
    entries: list[Entry]
    fixations: FixationTable | None = None
    class_order: Sequence[str] = ()  # As the set's paper numbers them.
    maps_are_stretched: bool = False  # Whether a heat map may have another shape than its image.


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def path_finder(folder: Path) -> Callable[[str], Path]:
    """Resolves paths as Windows and macOS would: with backslashes, and in any letter case."""

    @functools.cache
    def children(parent: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for child in parent.iterdir():
            found.setdefault(_loose(child.name), []).append(child)
        return found

    def find(written: str) -> Path:
        relative = Path(written.replace("\\", "/"))
        path = folder
        try:
            if (folder / relative).exists():
                return folder / relative
            for part in relative.parts:
                alike = children(path).get(_loose(part), [])
                path = alike[0] if len(alike) == 1 else path / part
        except (OSError, ValueError):
            return folder / relative
        return path

    return find


def find_file(folder: Path, *names: str) -> Path | None:
    """The first of these files that exists."""
    return next(filter(Path.is_file, map(path_finder(folder), names)), None)


def images_by_id(folder: Path, ids: Iterable[str]) -> dict[str, Path]:
    """The images of these ids anywhere below a folder; a DICOM file wins over converted copies."""
    wanted, found = set(ids), dict[str, list[Path]]()
    for path in list_images(folder):
        if image_id(path) in wanted:
            found.setdefault(image_id(path), []).append(path)
    chosen = {}
    for name, paths in found.items():
        dicoms = [path for path in paths if path.suffix.lower() == ".dcm"]
        if len(paths) > 1 and not dicoms:  # One of them could be a mask or a heat map.
            raise UserError(
                f"{paths[0]} and {paths[1]} could both be the image {name}. Keep one in {folder}."
            )
        chosen[name] = (dicoms or paths)[0]
    return chosen


def report_absent(source: Path, listed: Iterable[str], images: dict[str, Path], problems: Problems) -> None:
    """Public sets come without their images, and users often fetch only some."""
    listed = list(listed)
    if not images:
        raise UserError(
            f"None of the images that {source} lists is below its folder. They are named {some(listed, 2)}."
        )
    if absent := [name for name in listed if name not in images]:
        problems.warnings.append(
            f"{len(absent):,} of the {len(listed):,} images in {source.name} are not in the folder "
            f"({some(absent, 1)}). Results on the rest cannot be compared with published ones."
        )

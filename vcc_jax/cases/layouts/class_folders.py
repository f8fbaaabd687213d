"""A folder per class: CLASS/..., SPLIT/CLASS/... or CLASS/SPLIT/..."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vcc_jax.cases.layouts import egd_cxr, folder_names
from vcc_jax.cases.layouts.gaze_files import attach_gaze_file
from vcc_jax.cases.layouts.listing import Entry, Listing, path_id
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.errors import UserError, some
from vcc_jax.imaging.reading import image_id, list_images


def read(folder: Path, settings: DataConfig, problems: Problems) -> Listing | None:
    """None if no image lies in a subfolder. GazeGNN's copy of EGD-CXR has its classes under mimic_part_jpg."""
    root = folder / "mimic_part_jpg" if (folder / "mimic_part_jpg").is_dir() else folder
    paths = list_images(root)
    overlays = _overlays(paths, root, settings.classes)
    entries, outside = [], []
    for path in paths:
        if path in overlays:
            continue
        label, split = _class_and_split(path.relative_to(root).parts[:-1])
        if label:
            entries.append(Entry(image_id(path), path, str(path), {"label": label, "split": split}, split))
        else:
            outside.append(path)
    if not entries:
        return None
    _check_classes(folder, {entry.columns["label"] for entry in entries} - set(settings.classes))

    if outside:
        problems.warnings.append(
            f"{len(outside):,} images, such as {outside[0]}, are in no class's folder and are left out."
        )
    if overlays:
        problems.notes.append(
            f"{len(overlays):,} files that are named as masks or heat maps, such as {min(overlays)}, are left "
            "out. To use them, list them in the mask or gaze_map column of a labels.csv."
        )
    uses = Counter(entry.id for entry in entries)
    for entry in entries:
        if uses[entry.id] > 1:
            entry.id = path_id(entry.image, root)
    listing = Listing("a folder per class", folder, entries)
    attach_gaze_file(listing, folder, settings, problems)
    if listing.class_order == egd_cxr.CLASSES:
        listing.layout = "EGD-CXR in class folders"
    return listing


def _class_and_split(folders: Sequence[str]) -> tuple[str, str]:
    first, second = (*folders, "", "")[:2]
    if split := folder_names.split_of_folder(first):
        return second, split
    return first, folder_names.split_of_folder(second)


def _check_classes(folder: Path, names: set[str]) -> None:
    if others := sorted(name for name in names if not folder_names.may_be_class(name)):
        raise UserError(
            f"{folder} has no labels.csv, and {some(others, 4)} cannot be taken for classes: such folders hold "
            "a split, a part of the data or a kind of file. Add a labels.csv with the columns image and label "
            "or, if they are classes, list all classes in data.classes."
        )


def _overlays(paths: Sequence[Path], root: Path, classes: Sequence[str]) -> set[Path]:
    """Masks and the like: files in a class's folder for them, or named like an image but for a word such as mask."""

    def shared_name(path: Path) -> tuple[str, ...]:
        *folders, _ = path.relative_to(root).parts
        return tuple(filter(None, map(folder_names.without_kind, (*folders, image_id(path)))))

    marked, certain = set(), set()
    for path in paths:
        *folders, _ = path.relative_to(root).parts
        label = _class_and_split(folders)[0]
        if any(
            folder_names.names_an_overlay(name) for name in (*folders, image_id(path)) if name not in classes
        ):
            marked.add(path)
        if label and any(map(folder_names.names_an_overlay, folders[folders.index(label) + 1 :])):
            certain.add(path)
    if not marked:
        return set()
    images = {shared_name(path) for path in paths if path not in marked}
    return certain | {path for path in marked if shared_name(path) in images}

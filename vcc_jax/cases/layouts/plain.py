"""This project's own layout, labels.csv with fixations.csv, and a folder per class."""

from collections import Counter
from pathlib import Path

from vcc_jax.cases.layouts import egd_cxr
from vcc_jax.cases.layouts.listing import SPLIT_NAMES, Entry, Listing, find_file, path_finder
from vcc_jax.cases.problems import Problems
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.gaze.fixations import FixationTable, read_fixations
from vcc_jax.imaging.reading import image_id, list_images
from vcc_jax.tables import read_table

_NO_FILE = ("", "na", "n/a", "nan", "none", "null", "-")
# Folders that hold a kind of file, not a class: beside them, a labels.csv is missing.
_NOT_CLASSES = frozenset(
    {"images", "image", "img", "imgs", "masks", "mask", "dicom", "gaze", "heatmaps", "gaze_maps"}
)


def _fixations(folder: Path, settings: DataConfig, problems: Problems) -> FixationTable | None:
    if path := find_file(folder, "fixations.csv", "fixations.tsv"):
        with problems.collecting():
            return read_fixations(path, settings.gaze_units)
    return None


def read_labels_file(path: Path, settings: DataConfig, problems: Problems) -> Listing:
    table = read_table(path, ("image", settings.label_column))
    for name in ("id", "image", settings.label_column, "split", "patient", "mask", "gaze_map", "domain"):
        if name in table:
            table.array(name)  # Refuses two different columns of one name.
    find = path_finder(path.parent)
    entries = []
    for number, row in enumerate(table.rows()):
        where, split = table.where(number), row.get("split", "")
        if split and split.casefold() not in SPLIT_NAMES:
            problems.errors.append(f"{where}: unknown split {split!r}. Use train, validation or test.")
        if not row["image"]:
            problems.errors.append(f"{where}: the image is empty.")
            continue
        mask, gaze_map = (
            None if row.get(name, "").casefold() in _NO_FILE else find(row[name])
            for name in ("mask", "gaze_map")
        )
        name = row.get("id") or image_id(row["image"])
        entries.append(
            Entry(name, find(row["image"]), where, row, SPLIT_NAMES.get(split.casefold(), ""), mask, gaze_map)
        )
    return Listing(path.name, path, entries, _fixations(path.parent, settings, problems))


def read_class_folders(folder: Path, settings: DataConfig, problems: Problems) -> Listing | None:
    """CLASS/... or SPLIT/CLASS/...; GazeGNN's copy of EGD-CXR is the latter, under mimic_part_jpg."""
    root = folder / "mimic_part_jpg" if (folder / "mimic_part_jpg").is_dir() else folder
    entries, outside = [], []
    for path in list_images(root):
        parts = list(path.relative_to(root).parts[:-1])
        split = ""
        if parts and parts[0].casefold() in SPLIT_NAMES:
            split = SPLIT_NAMES[parts.pop(0).casefold()]
        if not parts:
            outside.append(path)
        elif parts[0].casefold() in _NOT_CLASSES:
            return None
        else:
            entries.append(Entry(image_id(path), path, str(path), {"label": parts[0], "split": split}, split))
    if not entries:
        return None
    if outside:
        problems.warnings.append(
            f"{len(outside):,} images, such as {outside[0]}, are in no class's folder and are left out."
        )
    uses = Counter(entry.id for entry in entries)
    for entry in entries:
        if uses[entry.id] > 1:
            entry.id = (entry.image.parent.relative_to(root) / entry.id).as_posix()
    egd_gaze = find_file(folder, "gaze/fixations.csv", "mimic_part_jpg/gaze/fixations.csv")
    if root != folder and egd_gaze:
        fixations = egd_cxr.read_gaze(egd_gaze)
        return Listing("EGD-CXR in class folders", folder, entries, fixations, egd_cxr.CLASSES)
    return Listing("a folder per class", folder, entries, _fixations(folder, settings, problems))

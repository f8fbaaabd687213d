"""The folders that the VCC-Net authors' code reads: SPLIT/img*/ with ready-made heat maps beside it."""

from collections import Counter
from pathlib import Path

from vcc_jax.cases.label_names import label_key
from vcc_jax.cases.layouts import egd_cxr, siim
from vcc_jax.cases.layouts.listing import SPLIT_NAMES, Entry, Listing, find_file
from vcc_jax.cases.problems import Problems
from vcc_jax.errors import UserError, some
from vcc_jax.imaging.reading import image_id, list_images
from vcc_jax.tables import read_table


def image_folders(folder: Path) -> list[Path]:
    splits = [child for child in sorted(folder.iterdir()) if child.name.casefold() in SPLIT_NAMES]
    return [found for split in splits if (found := _first_folder(split, "img_224", "img"))]


def _first_folder(parent: Path, *names: str) -> Path | None:
    return next((parent / name for name in names if (parent / name).is_dir()), None)


def _named_labels(path: Path, column: str) -> dict[str, tuple[str, str]]:
    table = read_table(path, ("image_id", column))
    rows = enumerate(zip(table.text("image_id"), table.text(column), strict=True))
    return {image_id(name): (label, table.where(row)) for row, (name, label) in rows}


def read(folder: Path, problems: Problems) -> Listing:
    test_labels = None
    classes: tuple[str, ...]
    if source := find_file(folder, "siim.csv"):
        labels, classes = siim.read_box_labels(source), siim.CLASSES
    elif source := find_file(folder, "mimic_part.csv"):
        labels, classes = _named_labels(source, "class_name"), egd_cxr.CLASSES
    elif source := find_file(folder, "MouseData.csv"):
        labels, classes = _named_labels(source, "class_id"), ("Normal", "TB")
        if test_source := find_file(folder, "test.csv"):
            test_labels = _named_labels(test_source, "class_id")
    else:
        raise UserError(
            f"{folder} has the VCC-Net authors' folders, but no siim.csv, mimic_part.csv or MouseData.csv."
        )

    # TB-Mouse's test table also lists other diseases, which the authors' loader skips.
    trained = {label_key(label) for label, _ in labels.values()} | {""}
    entries: list[Entry] = []
    other_classes: Counter[str] = Counter()
    for images in image_folders(folder):
        split = SPLIT_NAMES[images.parent.name.casefold()]
        own_labels = test_labels if split == "test" and test_labels is not None else labels
        maps_folder = _first_folder(images.parent, "gaze_224", "gaze")
        if maps_folder is None and split == "train":  # TB-Mouse has traces for its training images only.
            maps_folder = _first_folder(images.parent, "map_224")
        # The authors pair by position, where one missing file shifts every later map. Names are safe.
        maps = {image_id(path): path for path in list_images(maps_folder)} if maps_folder else {}
        paths, taken = list_images(images), {entry.id for entry in entries}
        for path in paths:
            if (name := image_id(path)) not in own_labels:
                problems.errors.append(f"{path} has no label in {source}.")
                continue
            label, where = own_labels[name]
            if own_labels is test_labels and label_key(label) not in trained:
                other_classes[label] += 1
                continue
            unique = f"{split}/{name}" if name in taken and own_labels is test_labels else name
            entries.append(
                Entry(unique, path, where, {"label": label, "split": split}, split, gaze_map=maps.get(name))
            )
        if strays := sorted(set(maps) - set(map(image_id, paths))):
            message = f"Heat maps in {maps_folder} that are not named like any image: {some(strays, 3)}."
            if len(strays) == len(maps):
                problems.errors.append(message)
            else:
                problems.warnings.append(message)
    if other_classes:
        counts = some(f"{count:,} {label}" for label, count in other_classes.items())
        problems.notes.append(f"Test images of classes that training does not have are left out: {counts}.")
    return Listing(
        "the VCC-Net authors' folders", source, entries, class_order=classes, maps_are_stretched=True
    )

"""What does not stop training but could make its results misleading."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from vcc_jax.cases.catalogue import Catalogue
from vcc_jax.cases.splits import likeness
from vcc_jax.errors import some

# Of the range from black to white. An image counts if 99% of its pixels lie this close to one end.
_FAINT = 0.1


def find_data_warnings(catalogue: Catalogue) -> list[str]:
    checks = (
        _empty_splits,
        _copies,
        _blank_images,
        _faint_images,
        _mixed_views,
        _gaze_coverage,
        _gaze_positions,
    )
    return [warning for check in checks for warning in check(catalogue)] if catalogue.listed else []


def _empty_splits(catalogue: Catalogue) -> Iterator[str]:
    kind = "finding" if catalogue.task.is_multi_label else "class"
    for split in ("validation", "test"):
        labels = [case.label for case in catalogue.cases if case.split == split]
        counts = dict(zip(catalogue.classes, catalogue.task.class_counts(labels), strict=True))
        if not labels:
            yield f"There are no {split} cases."
        elif absent := [name for name, count in counts.items() if not count]:
            yield f"The {split} split has no case of the {kind} {some(absent)}."


def _copies(catalogue: Catalogue) -> Iterator[str]:
    by_image = defaultdict(list)
    for case in catalogue.cases:
        by_image[case.copy_group].append(case)
    agreeing = defaultdict(list)
    for group in by_image.values():
        if len({case.label for case in group}) > 1:
            names = some(f"{case.id} ({catalogue.task.name_of(case.label)})" for case in group)
            yield f"{likeness(group).capitalize()} with different labels: {names}."
        elif len(group) > 1:
            agreeing[likeness(group)].append(" = ".join(case.id for case in group[:4]))
    for kind, groups in agreeing.items():
        yield f"{kind.capitalize()} within a split: {some(groups)}."


def _blank_images(catalogue: Catalogue) -> Iterator[str]:
    if blank := [case.id for case in catalogue.listed if case.facts.is_flat]:
        yield f"Blank images, with every pixel alike: {some(blank)}."


def _faint_images(catalogue: Catalogue) -> Iterator[str]:
    images = {case.id: case.facts for case in catalogue.listed if not case.facts.is_flat}
    advice = "Look at one with `vcc data preview`: its bit depth or its window may be wrong."
    if black := [name for name, facts in images.items() if facts.brightest < _FAINT]:
        yield f"Images that decode nearly black ({len(black):,}): {some(black)}. {advice}"
    if white := [name for name, facts in images.items() if facts.darkest > 1 - _FAINT]:
        yield f"Images that decode nearly white ({len(white):,}): {some(white)}. {advice}"


def _mixed_views(catalogue: Catalogue) -> Iterator[str]:
    views = Counter(case.facts.view for case in catalogue.listed if case.facts.view)
    if len(views) > 1:
        counts = some(f"{count:,} {view}" for view, count in views.most_common())
        yield f"The DICOM views are mixed ({counts}). A model can learn the view in place of the finding."


def _gaze_coverage(catalogue: Catalogue) -> Iterator[str]:
    """Compares each class with the rest; a gap must be both large and unlikely by chance."""
    labels = [case.label for case in catalogue.listed]
    gazed = [case.label for case in catalogue.listed if case.has_gaze]
    counts, gazed_counts = catalogue.task.class_counts(labels), catalogue.task.class_counts(gazed)
    overall = len(gazed) / len(labels)
    for number, name in reversed(list(enumerate(catalogue.classes))):
        own, rest = counts[number], len(labels) - counts[number]
        if not own or not rest:
            continue
        own_share = gazed_counts[number] / own
        rest_share = (len(gazed) - gazed_counts[number]) / rest
        standard_error = math.sqrt(overall * (1 - overall) * (1 / own + 1 / rest))
        if abs(own_share - rest_share) > max(0.2, 1.96 * standard_error):
            yield (
                f"Gaze coverage gives the label away: {own_share:.0%} of the cases of class {name} "
                f"have gaze, against {rest_share:.0%} of the others. "
                "A method that takes gaze as input can score by that alone, and background swap by its seam."
            )
            return


def _gaze_positions(catalogue: Catalogue) -> Iterator[str]:
    gaze = {case.id: case.fixations for case in catalogue.listed if case.fixations}
    if not gaze:
        return
    advice = "Check the units and the frame with `vcc data preview`."
    off = np.concatenate([~own.on_image for own in gaze.values()]).mean()
    if off > 0.1:
        yield f"{off:.0%} of the fixations lie off their image. {advice}"
    if lost := [name for name, own in gaze.items() if not own.on_image.any()]:
        yield f"Cases whose fixations all lie off the image, and so have no gaze: {some(lost)}."
    reach = np.concatenate([np.maximum(own.x, own.y) for own in gaze.values()])
    if len(reach) >= 20 and np.quantile(reach, 0.98) < 0.3:
        yield f"All gaze is in the top left corner: is it in percent, or pixels of smaller copies? {advice}"

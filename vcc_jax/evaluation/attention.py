"""Scores an attention map against gaze or a lesion mask, inside the image and never on its padding."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from vcc_jax.scoring.intervals import (
    Patients,
    bootstrap,
    bootstrap_estimate,
    estimate,
    patient_units,
    wilson,
    without_interval,
)
from vcc_jax.scoring.metrics import ratio
from vcc_jax.scoring.results import Estimate

Map: TypeAlias = Float[np.ndarray, "h w"]
Region: TypeAlias = Bool[np.ndarray, "h w"]
Pixels: TypeAlias = Float[np.ndarray, " pixels"]

EPSILON = float(np.finfo(float).eps)
FLAT = 1e-6  # A flat float32 map varies by about this share of its level after resizing.


def attention_scores(
    predicted: Map, gaze: Map, inside: Region, fixations: Float[np.ndarray, "n 3"] | None = None
) -> dict[str, float]:
    """CC, NSS, KL and SIM of one image; NaN where undefined. A flat prediction scores as chance.

    `fixations` are x and y as fractions of the canvas, and a weight.
    """
    inside = np.asarray(inside, bool)
    ours, theirs = _pixels(predicted, inside), _pixels(gaze, inside)
    scores = dict.fromkeys(("cc", "nss", "kl", "sim"), np.nan)
    if ours is None:
        return scores
    standard = np.zeros(inside.shape)
    standard[inside] = _standardised(ours)
    if fixations is not None:
        scores["nss"] = _mean_at(standard, inside, np.asarray(fixations, float).reshape(-1, 3))
    if theirs is not None and theirs.any():
        p, q = _density(ours), _density(theirs)
        scores["kl"] = max(0.0, float(q @ np.log(EPSILON + q / (p + EPSILON))))
        scores["sim"] = float(np.minimum(p, q).sum())
        scores["cc"] = _correlation(ours, theirs)
    return scores


def _correlation(ours: Pixels, theirs: Pixels) -> float:
    return np.nan if _is_flat(theirs) else float(np.mean(_standardised(ours) * _standardised(theirs)))


def reader_agreement(maps: Sequence[Map] | np.ndarray, inside: Region) -> dict[str, float]:
    """CC, KL and SIM of the other readers' pooled map against each reader's, averaged; NaN below two."""
    inside = np.asarray(inside, bool)
    readers = [_pixels(one, inside) for one in maps]
    seen = [_density(pixels) for pixels in readers if pixels is not None and pixels.any()]
    if len(seen) < 2:
        return dict.fromkeys(("cc", "kl", "sim"), np.nan)
    everyone = np.sum(seen, axis=0)
    everywhere = np.ones((1, inside.sum()), bool)
    scores = [attention_scores((everyone - own)[None], own[None], everywhere) for own in seen]
    return {name: float(np.mean([score[name] for score in scores])) for name in ("cc", "kl", "sim")}


def localisation_scores(attention: Map, mask: Region, inside: Region) -> dict[str, float]:
    """How well a map finds a lesion; NaN without one. A flat map gets the lesion's share of the image.

    `pointing` is 1 if the peak is on the lesion, and the share that is if several pixels tie. `overlap` is
    the intersection over union of the lesion and the pixels in the upper half of the map's range.
    """
    inside = np.asarray(inside, bool)
    values, lesion = _pixels(attention, inside), np.asarray(mask, bool)[inside]
    if values is None or not lesion.any():
        return {"pointing": np.nan, "overlap": np.nan}
    if _is_flat(values):
        values = np.zeros_like(values)
    peak = values == values.max()
    bright = values >= (values.max() + values.min()) / 2
    overlap = (bright & lesion).sum() / (bright | lesion).sum()
    return {"pointing": float(lesion[peak].mean()), "overlap": float(overlap)}


def mean_with_interval(
    values: ArrayLike, patients: Patients | None = None, proportion: bool = False, counts: ArrayLike = 1
) -> Estimate:
    """The mean of the finite values, weighted by `counts`, and their number `n`. Set `proportion` for hits."""
    values = np.asarray(values, float)
    defined = np.isfinite(values)
    _, units = np.unique(patient_units(patients, len(values))[defined], return_inverse=True)
    values, counts = values[defined], np.broadcast_to(counts, values.shape)[defined]
    if not counts.any():
        return without_interval("no case has what this score needs") | {"n": 0}
    mean, count = float(np.average(values, weights=counts)), int(units.max()) + 1
    if proportion and count == len(values):
        return estimate(mean, wilson(mean, count), "Wilson") | {"n": count}
    draws = bootstrap(lambda weights: {"mean": ratio(weights @ (values * counts), weights @ counts)}, units)
    return bootstrap_estimate(mean, draws["mean"], units, count if proportion else None) | {"n": len(values)}


def _pixels(image: Map, inside: Region) -> Pixels | None:
    values = np.asarray(image, float)[inside]
    return values if len(values) and np.isfinite(values).all() else None


def _is_flat(values: Pixels) -> bool:
    return bool(np.ptp(values) <= FLAT * np.abs(values).max())


def _standardised(values: Pixels) -> Pixels:
    return np.zeros_like(values) if _is_flat(values) else (values - values.mean()) / values.std()


def _density(values: Pixels) -> Pixels:
    mass = np.ones_like(values) if _is_flat(values) else values - min(values.min(), 0)
    return mass / mass.sum()


def _mean_at(image: Map, inside: Region, fixations: Float[np.ndarray, "n 3"]) -> float:
    on_canvas = ((fixations[:, :2] >= 0) & (fixations[:, :2] <= 1)).all(1)
    x, y, weight = fixations[on_canvas].T
    height, width = image.shape
    row = np.minimum((y * height).astype(int), height - 1)
    column = np.minimum((x * width).astype(int), width - 1)
    weight = weight * inside[row, column]
    return float(image[row, column] @ weight / weight.sum()) if weight.sum() > 0 else np.nan

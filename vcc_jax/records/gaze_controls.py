"""Controls for "does gaze help?": training on another image's gaze, the mean map, masks or less gaze."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vcc_jax.cases.case import Case
from vcc_jax.cases.labels import has_finding
from vcc_jax.errors import UserError
from vcc_jax.gaze.heatmaps import scale_to_peak
from vcc_jax.records.canvas import Frame, Record, resize
from vcc_jax.records.dataset import Dataset


def _donors(indices: Sequence[int], cases: Sequence[Case], rng: np.random.Generator) -> dict[int, int]:
    """Whose gaze each case gets. It is never its own, nor its patient's unless they have most of the cases."""
    if len(indices) == 1:
        raise UserError("train.gaze=other needs two training cases with gaze, and there is one.")
    owners = {index: cases[index].patient or cases[index].copy_group for index in indices}
    counts = Counter(owners.values())
    places = dict(zip(counts, rng.permutation(len(counts)).tolist(), strict=True))
    order = sorted(indices, key=lambda index: places[owners[index]])
    shift = min(max(counts.values(), default=0), len(order) // 2)
    return dict(zip(order, order[shift:] + order[:shift], strict=True))


def _with_gaze(record: Record, frame: Frame, gaze: np.ndarray, donor: Record | None = None) -> Record:
    """The record with another gaze map, which has no padding, and with the donor's fixations or none."""
    source, rows = (record, slice(0)) if donor is None else (donor, slice(None))
    return record | {
        "gaze": frame.pad(scale_to_peak(gaze)),
        "has_gaze": np.array(gaze.any()),
        "fixations": source["fixations"][rows],
        "fixation_start": source["fixation_start"][rows],
        "fixation_reader": source["fixation_reader"][rows],
    }


class ControlledDataset(Dataset):
    """A view of a data set in which only the records at `gazed`, which all have gaze, differ."""

    def __init__(self, dataset: Dataset, gazed: Sequence[int], source: str, share: float, seed: int) -> None:
        vars(self).update(vars(dataset))
        self._original, rng = dataset, np.random.default_rng(seed)
        # One order serves every share, so the cases kept at 0.25 are also among those kept at 0.5.
        kept = sorted(rng.permutation(gazed)[: round(share * len(gazed))].tolist())
        self._hidden = set(gazed) - set(kept)
        self.cases = [
            dataclasses.replace(case, has_gaze=False) if index in self._hidden else case
            for index, case in enumerate(dataset.cases)
        ]
        self.donors = _donors(kept, self.cases, rng) if source == "other" else {}
        self._averaged = set(kept if source == "mean" else ())
        self._total = sum(self._content(index) for index in sorted(self._averaged))

    def _content(self, index: int, size: tuple[int, int] | None = None) -> np.ndarray:
        """A case's true map without its padding, stretched to `size` or else to the canvas."""
        frame = self.frame(index)
        return resize(self._original[index]["gaze"][frame.box], size or frame.canvas)

    def __getitem__(self, index: int) -> Record:
        record, frame = self._original[index], self.frame(index)
        if index in self._hidden:
            return _with_gaze(record, frame, np.zeros(frame.content, np.float32))
        if index in self._averaged:
            return _with_gaze(record, frame, resize(np.asarray(self._total), frame.content))
        if (donor := self.donors.get(index)) is None:
            return record
        given = self._original[donor]
        x, y, durations = given["fixations"].T
        given["fixations"] = np.stack([*frame.to_canvas(*self.frame(donor).to_image(x, y)), durations], 1)
        return _with_gaze(record, frame, self._content(donor, frame.content), given)


class MasksAsGaze(Dataset):
    """A view of a data set in which a training case's gaze map is its mask.

    A case without a finding gets another's mask. Otherwise, having a map at all would give the label away.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        vars(self).update(vars(dataset))
        self._original, self._training = dataset, set(dataset.indices("train").tolist())
        masked = list(filter(dataset.has_mask, sorted(self._training)))
        if not masked:
            raise UserError("train.gaze=mask needs masks, but no training case has one.")
        rng = np.random.default_rng(seed)
        self._owners = {
            index: masked[rng.integers(len(masked))]
            for index in sorted(self._training)
            if not has_finding(dataset.cases[index].label, dataset.background)
        } | {index: index for index in masked}
        self.cases = [
            dataclasses.replace(case, has_gaze=index in self._owners) if index in self._training else case
            for index, case in enumerate(dataset.cases)
        ]

    def __getitem__(self, index: int) -> Record:
        record, frame = self._original[index], self.frame(index)
        if index not in self._training:
            return record
        gaze = np.zeros(frame.content, np.float32)
        if (owner := self._owners.get(index)) is not None:
            mask = (record if owner == index else self._original[owner])["mask"]
            gaze = resize(mask[self.frame(owner).box], frame.content)
        return _with_gaze(record, frame, gaze)


def control_gaze(dataset: Dataset, source: str, share: float, seed: int) -> Dataset:
    """The data set as training may see it. `source` is `train.gaze`, and `share` is `train.gaze_share`."""
    if source == "mask":
        dataset, source = MasksAsGaze(dataset, seed), "own"
    if source == "own" and share == 1:
        return dataset
    gazed = [int(index) for index in dataset.indices("train") if dataset.cases[index].has_gaze]
    if not gazed:
        raise UserError("train.gaze and train.gaze_share change nothing: no training case has gaze.")
    return ControlledDataset(dataset, gazed, source, share, seed)

"""Which cases training sees: a subset of the training split, and the cases of each epoch in their order."""

import copy
import dataclasses
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import grain
import numpy as np
from jaxtyping import Int

from vcc_jax.errors import UserError, choose, some
from vcc_jax.records.dataset import Dataset
from vcc_jax.scoring.metrics import Labels

log = logging.getLogger(__name__)

Places = Int[np.ndarray, " n"]
# It takes the training cases' labels and any of `rng`, `seed` and `epoch`, and gives an epoch's places in them.
SamplerFunction = Callable[..., object]

# Each use of random numbers has a stream of its own.
_EPOCH, _SUBSET = 1, 2


def shuffle(labels: Labels, seed: int, epoch: int) -> list[int]:
    """Every case once."""
    count = len(labels)
    endless = grain.MapDataset.range(count).shuffle(seed).repeat()
    return [endless[position] for position in range(epoch * count, (epoch + 1) * count)]


def _classes_of(labels: Labels) -> list[Places]:
    """The cases of each class. With several findings: those with each finding, and those with none."""
    if labels.ndim == 1:
        return [np.flatnonzero(labels == label) for label in np.unique(labels)]
    present = labels == 1
    return [np.flatnonzero(members) for members in [*present.T, ~present.any(1)] if members.any()]


def balanced(labels: Labels, rng: np.random.Generator) -> Places:
    """Every class equally often. No case of a class is repeated before all of them have been drawn."""
    classes = _classes_of(labels)
    shares = np.array_split(np.arange(len(labels)), len(classes))
    counts = rng.permutation([len(share) for share in shares])
    drawn = [np.resize(rng.permutation(cases), count) for cases, count in zip(classes, counts, strict=True)]
    return rng.permutation(np.concatenate(drawn))


SAMPLERS: dict[str, SamplerFunction] = {"shuffle": shuffle, "balanced": balanced}


def find_sampler(choice: str | SamplerFunction) -> SamplerFunction:
    return choice if callable(choice) else choose(SAMPLERS, choice, "train.sampler")


class Sampler:
    """The case at each position of the endless training stream. It depends on nothing but the seed."""

    def __init__(self, choice: str | SamplerFunction, cases: Places, labels: Labels, seed: int) -> None:
        self._sampler, self._cases, self._labels, self._seed = find_sampler(choice), cases, labels, seed
        self.epoch = functools.lru_cache(maxsize=4)(self._draw)

    def __call__(self, position: int) -> int:
        epoch, place = divmod(position, len(self._cases))
        return int(self.epoch(epoch)[place])

    def _draw(self, epoch: int) -> Places:
        rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(_EPOCH, epoch)))
        offered = {"rng": rng, "seed": self._seed, "epoch": epoch}
        wanted = inspect.signature(self._sampler).parameters
        arguments = {name: value for name, value in offered.items() if name in wanted}
        places, count = np.asarray(self._sampler(self._labels.copy(), **arguments)), len(self._cases)
        is_whole = places.dtype.kind in "iu"
        if places.shape != (count,) or not is_whole or places.min() < 0 or places.max() >= count:
            raise UserError(
                f"train.sampler must return {count:,} whole numbers from 0 to {count - 1:,}, which are places "
                f"in the labels. It returned {places.dtype} values of shape {places.shape}."
            )
        return self._cases[places]


def stratified_order(strata: Sequence[Hashable], seed: int) -> Places:
    """An order in which every beginning keeps the strata's shares, and each stratum has a case early."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SUBSET,)))
    members = defaultdict(list)
    for place in rng.permutation(len(strata)):
        members[strata[place]].append(place)
    turns = np.zeros(len(strata))
    for places in members.values():
        turns[places] = (np.arange(len(places)) + 0.5) / len(places)
        turns[places[0]] = -len(places)
    return np.lexsort((rng.random(len(strata)), turns))


def training_subset(dataset: Dataset, size: int | None, seed: int) -> Dataset:
    """The data set with `size` training cases. The others keep their places, and are in no split."""
    train, task = dataset.indices("train"), dataset.task
    if size is None or size == len(train):
        return dataset
    if size > len(train):
        raise UserError(f"train.cases is {size:,}, but the training split has only {len(train):,} cases.")
    labels = [dataset.cases[index].label for index in train]
    order = stratified_order(task.strata(labels), seed)
    kept = task.class_counts([labels[place] for place in order[:size]])
    if lost := np.flatnonzero((task.class_counts(labels) > 0) & (kept == 0)).tolist():
        log.warning(
            f"Warning: train.cases={size} leaves no case of {some(task.classes[one] for one in lost)}."
        )
    subset = copy.copy(dataset)
    subset.cases = list(dataset.cases)
    for index in train[order[size:]]:
        subset.cases[index] = dataclasses.replace(dataset.cases[index], split="")
    return subset

"""A config meets its data. Training, sweeps and benchmarks all start here."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.batches.inputs import CaseExamples, number_domains
from vcc_jax.batches.loader import DataLoader
from vcc_jax.batches.sampler import BatchSampler
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.records.columns import columns_fingerprint, find_categories
from vcc_jax.records.dataset import Dataset, open_dataset
from vcc_jax.records.gaze_controls import control_gaze
from vcc_jax.records.sources import Data
from vcc_jax.runtime.feature_cache import Loader, with_features
from vcc_jax.runtime.method import Method, Variables
from vcc_jax.scoring.metrics import Labels
from vcc_jax.training.monitor import Monitor
from vcc_jax.training.samplers import Sampler, training_subset
from vcc_jax.training.schedule import Schedule, Stage, total_steps
from vcc_jax.training.step import StageStep


@dataclasses.dataclass(frozen=True)
class TrainData:
    """Its properties are worked out on first use, so that a sweep can prepare many configs quickly."""

    config: Config
    dataset: Dataset
    subset: Dataset  # The same, with only the training cases that `train.cases` keeps.
    method: Method
    domains: int

    @property
    def plan(self) -> Schedule:
        """Of a run that starts now."""
        cases = len(self.subset.indices("train"))
        return Schedule(self.config, cases, first_steps=total_steps(self.config, cases))

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of each part of the data that training reads."""
        return self.dataset.fingerprint | columns_fingerprint(self.dataset, self.config.input.columns)

    @functools.cached_property
    def categories(self) -> dict[str, list[str]]:
        return find_categories(self.dataset, self.config.input.columns)

    @functools.cached_property
    def examples(self) -> CaseExamples:
        """With only the gaze that `train.gaze` and `train.gaze_share` let training see."""
        train = self.config.train
        controlled = control_gaze(self.subset, train.gaze, train.gaze_share, self.config.seed)
        return CaseExamples(controlled, self.method.input, self.categories)

    @property
    def criterion(self) -> Monitor:
        """What picks the checkpoint."""
        return Monitor.of(self.config.train.select, self.config)

    def labels(self, split: str) -> Labels:
        return self.subset.task.encode(
            [self.subset.cases[index].label for index in self.subset.indices(split)]
        )

    @functools.cached_property
    def order(self) -> Sampler:
        cases = self.subset.indices("train")
        return Sampler(self.config.train.sampler, cases, self.labels("train"), self.config.seed)

    def with_features(
        self, split: str, stage: Stage, variables: Variables, examples: Loader | None = None
    ) -> Loader:
        """A split's examples, with the cached features of the parts that the stage freezes."""
        method, cases = self.method.with_model(**stage.model), self.subset.indices(split)
        load = examples or self.examples
        return with_features(load, cases, method, variables, stage.freeze, training=split == "train")

    def batches(
        self, step: StageStep, steps: range, variables: Variables
    ) -> contextlib.AbstractContextManager[Iterator[DeviceExamples]]:
        """The training batches of `steps`, on the devices and laid out as `step` takes them.

        Runs whose batches are open at the same time share the devices' copy of the data, and the worker processes
        if they have the same `dataset` object.
        """

        def add_features(examples: Loader) -> Loader:
            is_augmented = bool(step.program.augmentations)
            return examples if is_augmented else self.with_features("train", step.stage, variables, examples)

        train = self.config.train
        draws = BatchSampler(self.order, step.slots, train.batch_size, self.config.seed)
        feed = DataLoader(self.dataset, self.examples, add_features, draws, step.devices.local_mesh)
        return feed.batches(steps, train.loading)


def prepare(config: Config, data: Data) -> TrainData:
    """Builds the method for the data's classes, and refuses data that it cannot train on.

    Call `check_config` first, since opening a folder can take minutes.
    """
    dataset = open_dataset(data, config.data)
    for split in ("train", "validation"):
        if not len(dataset.indices(split)):
            name = data if isinstance(data, str | Path) else "The data"
            raise UserError(f"{name} has too few cases: its {split} split is empty.")
    subset = training_subset(dataset, config.train.cases, config.seed)
    domains = int(number_domains(subset).max()) + 1
    method = Method.from_config(config, len(dataset.classes), domains, type(dataset.task))
    used = [case for case in subset.cases if case.split in ("train", "validation")]
    method.require_gaze([case.id for case in used if not case.has_gaze])
    return TrainData(config, dataset, subset, method, domains)

"""A config meets its data. Training, sweeps and benchmarks all start here."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.batches.loading import CaseExamples, number_domains
from vcc_jax.batches.stream import training_batches
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.records.columns import columns_fingerprint, find_categories
from vcc_jax.records.dataset import Dataset, open_dataset
from vcc_jax.records.gaze_controls import control_gaze
from vcc_jax.runtime.method import Method
from vcc_jax.training.plan import Plan, total_steps
from vcc_jax.training.step import Step


@dataclasses.dataclass(frozen=True)
class Prepared:
    """Its properties are worked out on first use, so that a sweep can prepare many configs quickly."""

    config: Config
    dataset: Dataset
    method: Method
    domains: int

    @property
    def plan(self) -> Plan:
        """Of a run that starts now."""
        cases = len(self.dataset.indices("train"))
        return Plan(self.config, cases, first_steps=total_steps(self.config, cases))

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
        controlled = control_gaze(self.dataset, train.gaze, train.gaze_share, self.config.seed)
        return CaseExamples(controlled, self.method.input, self.categories)

    def batches(
        self, step: Step, steps: range
    ) -> contextlib.AbstractContextManager[Iterator[DeviceExamples]]:
        """The training batches of `steps`, on the devices and laid out as `step` takes them."""
        return training_batches(
            self.examples,
            self.dataset.indices("train"),
            step.slots,
            step.devices.shard,
            batch_size=self.config.train.batch_size,
            seed=self.config.seed,
            steps=steps,
            longest=self.examples.longest,
        )


def prepare(config: Config, data: Path | Dataset) -> Prepared:
    """Builds the method for the data's classes, and refuses data that it cannot train on.

    Call `check_config` first, since opening a folder can take minutes.
    """
    dataset = data if isinstance(data, Dataset) else open_dataset(data, config.data)
    for split in ("train", "validation"):
        if not len(dataset.indices(split)):
            name = data if isinstance(data, Path) else "The data"
            raise UserError(f"{name} has too few cases: its {split} split is empty.")
    domains = int(number_domains(dataset).max()) + 1
    method = Method.from_config(config, len(dataset.classes), domains, type(dataset.task))
    method.require_gaze([case.id for case in dataset.cases if case.split != "test" and not case.has_gaze])
    return Prepared(config, dataset, method, domains)

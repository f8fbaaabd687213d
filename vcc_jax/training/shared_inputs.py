"""What the runs of a pack start from. Each part is made once for all runs that would make the same."""

from collections.abc import Hashable
from pathlib import Path

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.inputs import summarise
from vcc_jax.configuration.schema import Config
from vcc_jax.records.dataset import Dataset
from vcc_jax.records.sources import Data, Opened
from vcc_jax.runs.record import Weights
from vcc_jax.runs.run import Run
from vcc_jax.runtime.method import Variables
from vcc_jax.training.data import TrainData, prepare
from vcc_jax.training.kinship import batches_key
from vcc_jax.training.start import starting_variables
from vcc_jax.weights.pretrained import Part


class SharedInputs:
    def __init__(self, data: Data) -> None:
        self.data = data
        self._datasets: dict[str, Dataset] = {}
        self._summaries: dict[Hashable, DatasetStats] = {}
        self._starts: dict[Hashable, tuple[Variables, tuple[Weights, ...]]] = {}

    def prepared(self, config: Config, folder: Path) -> TrainData:
        """`folder` is where the data lies."""
        source = self._datasets.get(repr(config.data), self.data if isinstance(self.data, Opened) else folder)
        prepared = prepare(config, source)
        self._datasets[repr(config.data)] = prepared.dataset
        return prepared

    def summary(self, prepared: TrainData) -> DatasetStats:
        if (key := batches_key(prepared.config)) not in self._summaries:
            self._summaries[key] = summarise(prepared.examples.dataset)
        return self._summaries[key]

    def starting_variables(
        self, prepared: TrainData, weights: Run | list[Part]
    ) -> tuple[Variables, tuple[Weights, ...]]:
        config, method, classes = prepared.config, prepared.method, prepared.dataset.classes
        # A model of the user's may start a weight from one of its traced numbers.
        is_ours = type(method.model).__module__.startswith("vcc_jax.")
        key = method.split_traced()[0] if is_ours else method, config.seed, config.pretrained, classes
        if key not in self._starts:
            self._starts[key] = starting_variables(method, config.seed, weights, classes)
        return self._starts[key]

"""What a trial does. The rest of the package only keeps the books, and imports no JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import vcc_jax
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.files import sha256_of
from vcc_jax.runs.formats import Stored
from vcc_jax.runs.run import Run
from vcc_jax.sweeps.plan import naming_method
from vcc_jax.sweeps.store import Scores
from vcc_jax.training.monitor import ATTENTION_CC

if TYPE_CHECKING:
    from vcc_jax.records.dataset import Dataset
    from vcc_jax.runtime.method import Method
    from vcc_jax.sweeps.worker import Ties
    from vcc_jax.training.trainer import RunSpec

# Called with a validation's scores and whether the trial must go on. If not, it may raise to stop it.
Watcher = Callable[[Scores, bool], None]


class Order(NamedTuple):
    """One trial to train."""

    config: Config
    run: Run
    watch: Watcher
    end: Callable[[Scores | Exception], None]  # Called with its best validation scores, or its own error.


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a sweep's trials read, so that a later launch can tell whether it has changed."""

    fingerprints: dict[str, dict[str, str]]  # Of the data's parts, by method.
    weights: dict[str, list[str]]  # Hashes of the pretrained weights, by method.


def _opener(data: Path) -> Callable[[Config], "Dataset"]:
    """Opens the data once for all configs that have the same `data.*`."""
    datasets: dict[str, Dataset] = {}

    def dataset_of(config: Config) -> "Dataset":
        if (settings := repr(config.data)) not in datasets:
            datasets[settings] = vcc_jax.open_dataset(data, config.data)
        return datasets[settings]

    return dataset_of


def _test_labels(dataset: "Dataset") -> list[tuple[str, str]]:
    return [(case.id, dataset.task.name_of(case.label)) for case in dataset.cases if case.split == "test"]


def _fetch_and_hash(method: "Method", pretrained: str | None) -> list[str]:
    """Records hold only a file's name, which does not tell one model.safetensors from another."""
    from vcc_jax.runtime.checkpoints import CheckpointDir
    from vcc_jax.training.start import fetch_weights

    found = fetch_weights(method, pretrained)
    if isinstance(found, Run):
        return [str(CheckpointDir(found.best).read().notes.checksum)]
    return [sha256_of(part.file) for part in found]


def _validation_scores(line: Stored) -> Scores:
    prefix = "validation/"
    return {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}


def _blaming(method: str) -> contextlib.AbstractContextManager[None]:
    return naming_method(method, f"--skip {method!r} leaves the method out.")


def _entry(order: Order) -> tuple["RunSpec", Callable[[Exception | None], None]]:
    from vcc_jax.runtime.checkpoints import CheckpointDir
    from vcc_jax.training.trainer import RunSpec

    config, run, watch, end = order
    if run.info_file.exists() and run.record.pruned and not run.best.exists():
        raise UserError(f"{run} has no checkpoint left. Delete it, so that it is trained again.")
    saved = CheckpointDir(run.latest).step()
    for line in run.metrics():  # The watcher hears of a resumed run's earlier validations too.
        if "validation/loss" in line and (line["step"] <= saved or run.record.pruned):
            watch(_validation_scores(line), True)

    def on_validation(step: int, scores: Scores) -> None:
        watch(scores, step == run.record.steps or bool(config.train.patience and run.early_stop()))

    def on_end(error: Exception | None) -> None:
        if error:
            return end(error)
        run.prune()
        best = CheckpointDir(run.best).notes()
        assert best is not None and best.scores is not None
        end(best.scores.without_thresholds() | {"step": best.step})

    return RunSpec(config, run, on_validation), on_end


class Training:
    """Tests and benchmarks of the bookkeeping put a trivial class in its place."""

    packs = True  # Whether it gains from training trials together.

    def trace(self, configs: Sequence[tuple[str, Config]], data: Path, metric: str) -> None:
        """The checks that start JAX, on one config of each method."""
        from vcc_jax.training.data import prepare
        from vcc_jax.training.preflight import check_config, check_own_code, require_attention

        for name, config in dict(configs).items():
            with _blaming(name):
                check_config(config)
                check_own_code(config, data)
                if ATTENTION_CC in (metric, config.train.select):
                    require_attention(prepare(config, data), ATTENTION_CC, "The score that chooses")

    def prepare(self, configs: Sequence[tuple[str, Config]], data: Path) -> Inputs:
        """Checks the methods, fetches their weights and builds their data, without touching a device."""
        from vcc_jax.training.data import prepare
        from vcc_jax.training.preflight import _check_sampler_and_scores, check_config

        inputs = Inputs({}, {name: [] for name, _ in configs})
        fetch = functools.cache(_fetch_and_hash)
        for name, config in configs:
            with _blaming(name):
                hashes = fetch(check_config(config).split_traced()[0], config.pretrained)
            inputs.weights[name] += [digest for digest in hashes if digest not in inputs.weights[name]]

        dataset_of, (first_name, first_config) = _opener(data), configs[0]
        if not (test_labels := _test_labels(dataset_of(first_config))):
            raise UserError(f"{data} has no test cases, on which a sweep scores what it has chosen.")
        for name, config in configs:
            dataset = dataset_of(config)
            with _blaming(name):
                prepared = prepare(config, dataset)
                if name not in inputs.fingerprints:  # Once for each method.
                    _check_sampler_and_scores(prepared)
                # Test cases too, before any training.
                prepared.method.require_gaze([case.id for case in dataset.cases if not case.has_gaze])
                if _test_labels(dataset) != test_labels:
                    raise UserError(f"Its test cases differ from those of {first_name!r}.")
            inputs.fingerprints.setdefault(name, dataset.fingerprint)
        return inputs

    def changes(self, config: Config, run: Run) -> list[str]:
        """How a trial's config and code differ from those that its run was trained with."""
        from vcc_jax.training.resuming import changes

        return changes(run, config)

    def bring_up_to_date(self, runs: Iterable[tuple[Config, Run]], data: Path) -> None:
        """Rewrites runs of an earlier format, which drops their patient ids and paths."""
        from vcc_jax.training.resuming import bring_up_to_date

        dataset_of = _opener(data)
        for config, run in runs:
            with run.writing():
                bring_up_to_date(run, dataset_of(config).cases)

    def start(self, devices: int | None) -> None:
        """A worker without its devices stops the sweep, instead of failing every trial."""
        from vcc_jax.runtime.devices import select_devices

        select_devices(devices)

    def has_spare_room(self) -> bool:
        """Whether one trial leaves much of a device idle."""
        from vcc_jax.ops.platform import uses_cpu_kernels

        return not uses_cpu_kernels()

    def ties(self, config: Config, run: Run) -> "Ties":
        from vcc_jax.runtime.checkpoints import CheckpointDir
        from vcc_jax.training.packing.keys import PackKey

        return PackKey.of(config, CheckpointDir(run.latest).step())

    def train_pack(self, orders: Sequence[Order], data: Path, devices: int | None) -> None:
        """Trains or resumes them."""
        from vcc_jax.training.packing.driver import train_many

        endings = dict(map(_entry, orders))
        with contextlib.closing(train_many(list(endings), data, devices)) as outcomes:
            for spec, error in outcomes:
                endings[spec](error)

    def score(self, config: Config, data: Path, run: Run, devices: int | None) -> None:
        """Writes the run's predictions.csv and evaluation.json for the test split."""
        network = config.model.network
        predictor = vcc_jax.load(run, devices=devices, network=network if isinstance(network, type) else None)
        vcc_jax.evaluate(predictor, data=data, config=config, explain=0)

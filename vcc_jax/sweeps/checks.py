"""What a launch checks before any trial trains: that each method can, and that an earlier launch still counts."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.hashing import file_digest
from vcc_jax.records.dataset import Dataset, open_dataset
from vcc_jax.runs.record import changed_data
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import CheckpointDir
from vcc_jax.runtime.method import Method
from vcc_jax.sweeps.plan import Plan, naming_method
from vcc_jax.sweeps.store import Folder, SweepRecord, Trial
from vcc_jax.training import resuming
from vcc_jax.training.data import prepare
from vcc_jax.training.preflight import check_config, preflight, require_attention
from vcc_jax.training.start import fetch_weights

MAX_CHANGES_SHOWN = 8


class Inputs:
    """The data and the pretrained weights that a sweep's trials read. Only `preflight` touches a device."""

    def __init__(self, plan: Plan, data: Path) -> None:
        self._plan, self._data = plan, data
        self._datasets: dict[str, Dataset] = {}

    def dataset(self, config: Config) -> Dataset:
        """The data, which is opened once for all configs that have the same `data.*`."""
        if (settings := repr(config.data)) not in self._datasets:
            self._datasets[settings] = open_dataset(self._data, config.data)
        return self._datasets[settings]

    def weights(self) -> dict[str, list[str]]:
        """The hashes of each method's pretrained weights, which this fetches."""
        found: dict[str, list[str]] = {name: [] for name in self._plan.methods}
        hashes_of = functools.cache(_fetch_and_hash)
        for name, config in self._plan.known_configs:
            with _blaming(name):
                hashes = hashes_of(check_config(config).split_traced()[0], config.pretrained)
            found[name] += [digest for digest in hashes if digest not in found[name]]
        return found

    def preflight(self) -> None:
        """Runs the preflight on one config of each method."""
        for name, config in dict(self._plan.known_configs).items():
            with _blaming(name):
                checked = preflight(config, self._datasets.get(repr(config.data), self._data))
                require_attention(checked, self._plan.monitor.name, "The study's metric")
            self._datasets[repr(config.data)] = checked.dataset

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """The hashes of each method's data. It refuses methods that could not be scored on the same test cases."""
        found: dict[str, dict[str, str]] = {}
        tested: dict[int | None, tuple[str, list[tuple[str, str]]]] = {}  # By test fold.
        for name, config in self._plan.known_configs:
            dataset = self.dataset(config)
            first_name, test_labels = tested.setdefault(config.data.test_fold, (name, _test_labels(dataset)))
            if not test_labels:
                raise UserError(
                    f"{self._data} has no test cases, on which a sweep scores what it has chosen."
                )
            with _blaming(name):
                # Training asks this only of its own cases, but the test cases will need gaze too.
                method = prepare(config, dataset).method
                method.require_gaze([case.id for case in dataset.cases if not case.has_gaze])
                if _test_labels(dataset) != test_labels:
                    raise UserError(f"Its test cases differ from those of {first_name!r}.")
            found.setdefault(name, dataset.fingerprint)
        return found


def _blaming(method: str) -> contextlib.AbstractContextManager[None]:
    return naming_method(method, f"--skip {method!r} leaves the method out.")


def _fetch_and_hash(method: Method, pretrained: str | None) -> list[str]:
    """The hashes of the pretrained weights. Their names would not tell one model.safetensors from another."""
    found = fetch_weights(method, pretrained)
    if isinstance(found, Run):
        return [str(CheckpointDir(found.best).read().notes.checksum)]
    return [file_digest(part.file) for part in found]


def _test_labels(dataset: Dataset) -> list[tuple[str, str]]:
    return [(case.id, dataset.task.name_of(case.label)) for case in dataset.cases if case.split == "test"]


def _refuse(folder: Folder, method: str, changes: Sequence[str]) -> None:
    if changes:
        listed = "; ".join(changes[:MAX_CHANGES_SHOWN])
        raise UserError(f"{folder.path} holds another sweep: for {method}, {listed}. Choose another --out.")


def refuse_changed_methods(plan: Plan, folder: Folder, earlier: SweepRecord) -> None:
    """Refuses any change to a method that has run. Methods may be added or left out, and a search may grow."""
    for name, definition in plan.definitions().items():
        if name in earlier.definitions and folder.states.exists():
            _refuse(folder, name, earlier.definitions[name].changes_to(definition))
    for trial in _started_trials(plan, folder):
        _refuse(folder, trial.name, resuming.changes(folder.run(trial.name), plan.config(trial)))


def refuse_changed_inputs(folder: Folder, earlier: SweepRecord, record: SweepRecord) -> None:
    for name, fingerprint in record.fingerprints.items():
        _refuse(folder, name, changed_data(earlier.fingerprints.get(name, fingerprint), fingerprint))
    for name, hashes in record.weights.items():
        if earlier.weights.get(name, hashes) != hashes:
            _refuse(folder, name, ["the pretrained weights differ"])


def _started_trials(plan: Plan, folder: Folder) -> Iterator[Trial]:
    for trial in itertools.chain.from_iterable(plan.settings()):
        state = folder.state(trial.name)
        if "point" in state and folder.run(trial.name).has_started():
            yield dataclasses.replace(trial, point=state["point"])


def upgrade_trials(plan: Plan, folder: Folder, inputs: Inputs) -> None:
    """Rewrites the runs and states of an earlier format, which drops their patient ids and paths."""
    for trial in _started_trials(plan, folder):
        if (run := folder.run(trial.name)).record.format_version == 1:
            with run.writing():
                resuming.bring_up_to_date(run, inputs.dataset(plan.config(trial)).cases)
    if folder.record.format_version == 1:
        for path in folder.states.glob("*.json"):
            folder.update(path.stem)

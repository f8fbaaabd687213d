"""What a trial does. The rest of the package only keeps the books, and imports no JAX."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax.cases.case import Case
from vcc_jax.configuration.keys import to_plain
from vcc_jax.errors import UserError
from vcc_jax.files import sha256_of
from vcc_jax.runs.run import Run
from vcc_jax.sweeps.trials import SCORES, Scores

if TYPE_CHECKING:
    from vcc_jax.runtime.method import Method

# Called with a validation's scores and whether the trial must go on. If not, it may raise to stop it.
Watcher = Callable[[Scores, bool], None]


@dataclasses.dataclass(frozen=True)
class Prepared:
    fingerprints: dict[str, dict[str, str]]  # Of the data's parts, by method.
    weights: dict[str, list[str]]  # Hashes of the pretrained weights, by method.


class _Facts(NamedTuple):
    fingerprint: dict[str, str]
    test: list[tuple[str, str]]
    without_gaze: list[str]


def _open(data: Path, config: ConfigDict) -> _Facts:
    dataset = vcc_jax.open_dataset(data, config.data)
    test = [(case.id, dataset.classes[case.label]) for case in dataset.cases if case.split == "test"]
    if not test:
        raise UserError(f"{data} has no test cases, on which a sweep scores what it has chosen.")
    without_gaze = [case.id for case in dataset.cases if not case.has_gaze]
    return _Facts(dataset.fingerprint, test, without_gaze)


def _fetch_and_hash(method: "Method", pretrained: str | None) -> list[str]:
    """Records hold only a file's name, which does not tell one model.safetensors from another."""
    from vcc_jax.runtime.checkpoints import Slot
    from vcc_jax.training.start import fetch_weights

    found = fetch_weights(method, pretrained)
    if isinstance(found, Run):
        return [Slot(found.best).read().notes["checksum"]]
    return [sha256_of(part.file) for part in found]


@contextlib.contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Method {method!r}: {error} --skip {method!r} leaves the method out.") from None


class Training:
    """Tests and benchmarks of the bookkeeping put a trivial class in its place."""

    def prepare(self, configs: Sequence[tuple[str, ConfigDict]], data: Path) -> Prepared:
        """Checks the methods, fetches their weights and builds their data, without touching a device."""
        from vcc_jax.training.launch import check_method

        datasets: dict[str, _Facts] = {}
        fingerprints: dict[str, dict[str, str]] = {}
        weights: dict[str, list[str]] = {name: [] for name, _ in configs}
        fetch = functools.cache(_fetch_and_hash)
        for name, config in configs:
            with _blaming(name):
                hashes = fetch(check_method(config).split_traced()[0], config.pretrained)
            weights[name] += [digest for digest in hashes if digest not in weights[name]]
        for name, config in configs:
            if (settings := json.dumps(to_plain(config.data))) not in datasets:
                datasets[settings] = _open(data, config)
            facts, first = datasets[settings], next(iter(datasets.values()))
            with _blaming(name):
                check_method(config).require_gaze(facts.without_gaze)  # Test cases too, before any training.
                if facts.test != first.test:
                    raise UserError(f"Its test cases differ from those of {configs[0][0]!r}.")
            fingerprints.setdefault(name, facts.fingerprint)
        return Prepared(fingerprints, weights)

    def changes(self, config: ConfigDict, run: Run) -> list[str]:
        """How a trial's config and code differ from those that its run was trained with."""
        from vcc_jax.training.record import changes

        return changes(run, config)

    def bring_up_to_date(self, runs: Iterable[tuple[ConfigDict, Run]], data: Path) -> None:
        """Rewrites runs of an earlier format, which drops their patient ids and paths."""
        from vcc_jax.training.record import bring_up_to_date

        cases: dict[str, list[Case]] = {}
        for config, run in runs:
            if (settings := json.dumps(to_plain(config.data))) not in cases:
                cases[settings] = vcc_jax.open_dataset(data, config.data).cases
            with run.writing():
                bring_up_to_date(run, cases[settings])

    def start(self, devices: int | None) -> None:
        """A worker without its devices stops the sweep, instead of failing every trial."""
        from vcc_jax.runtime.devices import select_devices

        select_devices(devices)

    def train(self, config: ConfigDict, data: Path, run: Run, devices: int | None, watch: Watcher) -> Scores:
        """Trains or resumes, and returns the best checkpoint's validation scores."""
        from vcc_jax.runtime.checkpoints import Slot

        if run.info_file.exists() and run.record.pruned and not run.best.exists():
            raise UserError(f"{run} has no checkpoint left. Delete it, so that it is trained again.")
        saved = (Slot(run.latest).notes() or {"step": 0})["step"]
        for line in run.metrics():  # The watcher hears of a resumed run's earlier validations too.
            if "validation/loss" in line and (line["step"] <= saved or run.record.pruned):
                watch({name: line[f"validation/{name}"] for name in SCORES}, True)
        vcc_jax.train(
            config,
            data=data,
            out=run.path,
            devices=devices,
            on_validation=lambda step, scores: watch(scores, step == Run(run.path).record.steps),
        )
        Run(run.path).prune()
        best = Slot(run.best).notes() or {}
        return {name: best[name] for name in (*SCORES, "step")}

    def score(self, config: ConfigDict, data: Path, run: Run, devices: int | None) -> None:
        """Writes the run's predictions.csv and evaluation.json for the test split."""
        network = config.model.network
        predictor = vcc_jax.load(run, devices=devices, network=network if callable(network) else None)
        vcc_jax.evaluate(predictor, data=data)

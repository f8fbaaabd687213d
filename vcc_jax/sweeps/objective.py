"""What a trial does. The rest of the package only keeps the books, and imports no JAX."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

import vcc_jax
from vcc_jax.configuration.keys import to_plain
from vcc_jax.errors import UserError
from vcc_jax.runs import Run
from vcc_jax.sweeps.folder import SCORES
from vcc_jax.sweeps.published import recognise

Scores = dict[str, Any]
# Called with a validation's scores and whether the trial must go on. If not, it may raise to stop it.
Watcher = Callable[[Scores, bool], None]


class _Facts(NamedTuple):
    fingerprint: dict[str, str]
    test: list[tuple[str, str]]
    without_gaze: list[str]
    published_set: str | None


def _open(data: Path, config: ConfigDict) -> _Facts:
    dataset = vcc_jax.open_dataset(data, config.data)
    test = [(case.id, dataset.classes[case.label]) for case in dataset.cases if case.split == "test"]
    if not test:
        raise UserError(f"{data} has no test cases, on which a sweep scores what it has chosen.")
    without_gaze = [case.id for case in dataset.cases if not case.has_gaze]
    published_set = recognise(dataset.classes, len(dataset) - len(test), len(test))
    return _Facts(dataset.fingerprint, test, without_gaze, published_set)


@contextlib.contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Method {method!r}: {error} --skip {method!r} leaves the method out.") from None


class Training:
    """Tests and benchmarks of the bookkeeping put a trivial class in its place."""

    def prepare(self, configs: Sequence[tuple[str, ConfigDict]], data: Path) -> dict[str, Any]:
        """Checks the methods, fetches their weights and builds their data, without touching a device.

        Returns each method's data "fingerprints", and the "published_set" if the data is a paper's.
        """
        from vcc_jax.training.launch import check_method
        from vcc_jax.training.start import fetch_weights

        datasets: dict[str, _Facts] = {}
        fingerprints: dict[str, dict[str, str]] = {}
        fetched = set()
        for name, config in configs:
            with _blaming(name):
                model = check_method(config).split_traced()[0]
                if (model, config.pretrained) not in fetched:
                    fetched.add((model, config.pretrained))
                    fetch_weights(model, config.pretrained)
        for name, config in configs:
            if (settings := json.dumps(to_plain(config.data))) not in datasets:
                datasets[settings] = _open(data, config)
            facts, first = datasets[settings], next(iter(datasets.values()))
            with _blaming(name):
                check_method(config).require_gaze(facts.without_gaze)  # Test cases too, before any training.
                if facts.test != first.test:
                    raise UserError(f"Its test cases differ from those of {configs[0][0]!r}.")
            fingerprints.setdefault(name, facts.fingerprint)
        return {"fingerprints": fingerprints, "published_set": first.published_set}

    def start(self, devices: int | None) -> None:
        """A worker without its devices stops the sweep, instead of failing every trial."""
        from vcc_jax.training.devices import select_devices

        select_devices(devices)

    def train(self, config: ConfigDict, data: Path, run: Run, devices: int | None, watch: Watcher) -> Scores:
        """Trains or resumes, and returns the best checkpoint's validation scores."""
        from vcc_jax.training.checkpoints import Slot

        saved = (Slot(run.latest).notes() or {"step": 0})["step"]
        for line in run.metrics():  # The watcher hears of a resumed run's earlier validations too.
            if "validation/loss" in line and (line["step"] <= saved or run.info.get("pruned")):
                watch({name: line[f"validation/{name}"] for name in SCORES}, True)
        vcc_jax.train(
            config,
            data=data,
            out=run.path,
            devices=devices,
            on_validation=lambda step, scores: watch(scores, step == run.info["steps"]),
        )
        Run(run.path).prune()
        best = Slot(run.best).notes() or {}
        return {name: best[name] for name in (*SCORES, "step")}

    def score(self, config: ConfigDict, data: Path, run: Run, devices: int | None) -> None:
        """Writes the run's predictions.csv and evaluation.json for the test split."""
        network = config.model.network
        predictor = vcc_jax.load(run, devices=devices, network=network if callable(network) else None)
        vcc_jax.evaluate(predictor, data=data)

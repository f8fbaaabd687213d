"""What a trial does. The rest of the package only keeps the books, and imports no JAX."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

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


class Training:
    """Tests and benchmarks of the bookkeeping put a trivial class in its place."""

    def prepare(self, configs: Iterable[tuple[str, ConfigDict]], data: Path) -> dict[str, Any]:
        """Checks the methods, fetches their weights and builds their data, without touching a device.

        Returns each method's data "fingerprints", and the "published_set" if the data is a paper's.
        """
        from vcc_jax.training.launch import check_method
        from vcc_jax.training.start import fetch_weights

        configs = list(configs)
        methods = {}
        for name, config in configs:
            try:
                method = check_method(config)
                if (key := (method.split_traced()[0], config.pretrained, name)) not in methods:
                    methods[key] = method
                    fetch_weights(method, config.pretrained)
            except UserError as error:
                raise UserError(f"Method {name!r}: {error}") from None

        datasets: dict[str, Any] = {}
        fingerprints, tested = {}, None
        for name, config in configs:
            if (settings := json.dumps(to_plain(config.data))) not in datasets:
                dataset = vcc_jax.open_dataset(data, config.data)
                test = [
                    (case.id, dataset.classes[case.label]) for case in dataset.cases if case.split == "test"
                ]
                if not test:
                    raise UserError(f"{data} has no test cases, on which a sweep scores what it has chosen.")
                if test != (tested := tested or test):
                    raise UserError(
                        f"{name} has other test cases than {configs[0][0]}. Give it its own sweep."
                    )
                datasets[settings] = dataset.fingerprint
            fingerprints.setdefault(name, datasets[settings])
        published_set = recognise(dataset.classes, len(dataset) - len(test), len(test))
        return {"fingerprints": fingerprints, "published_set": published_set}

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

"""Weights & Biases and MLflow, with all that they would gather by themselves switched off."""

import os
import re
import time
import uuid
from pathlib import Path

from vcc_jax.files import write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.training.loggers.logger import Numbers, Settings, run_name

PROJECT = "vcc-jax"


def _id_file(run: Run, service: str) -> Path:
    """It holds the service's id of the run, so that a resumed run goes on in the same place."""
    return run.path / f"{service}_id.txt"


def _known_id(run: Run, service: str) -> str | None:
    file = _id_file(run, service)
    return file.read_text(encoding="utf-8").strip() if file.exists() else None


class WeightsAndBiases:
    def __init__(self, run: Run) -> None:
        self._run = run

    def start(self, settings: Settings) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        private = wandb.Settings(
            quiet=True,
            console="off",
            disable_code=True,
            disable_git=True,
            disable_job_creation=True,
            save_code=False,
            label_disable=True,
            sagemaker_disable=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            host="",
            docker="",
            program="",
            program_abspath="",
            program_relpath="",
        )
        known = _known_id(self._run, "wandb") or uuid.uuid4().hex[:12]
        self._remote = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            id=known,
            name=run_name(settings),
            resume="allow",
            reinit="create_new",  # A run that the user has open stays open.
            settings=private,
        )
        write_atomically(_id_file(self._run, "wandb"), known)
        self._remote.config.update(dict(settings), allow_val_change=True)

    def log(self, step: int, numbers: Numbers) -> None:
        self._remote.log(dict(numbers), step=step, commit=True)

    def close(self) -> None:
        self._remote.finish()


def _mlflow_key(name: str) -> str:
    """A store in a folder makes each name a file, so it cannot hold both "loss" and "loss/cls"."""
    prefix = "validation/" if name.startswith("validation/") else ""
    return prefix + re.sub(r"[^\w\-. ]", "_", name.removeprefix(prefix).replace("/", "."))


class MLflow:
    """It uses the client, since `mlflow.start_run` tags a run with the user, the script and the git commit."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def start(self, settings: Settings) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # mlflow-skinny has no other local store.
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient(None if mlflow.is_tracking_uri_set() else "mlruns")
        if known := _known_id(self._run, "mlflow"):
            self._id = known
            client.update_run(known, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        try:
            experiment = client.create_experiment(name)
        except mlflow.MlflowException:  # It exists. Looking first would race with a sweep's other workers.
            if (found := client.get_experiment_by_name(name)) is None:
                raise
            experiment = found.experiment_id
        self._id = client.create_run(experiment, run_name=run_name(settings)).info.run_id
        client.log_batch(
            self._id, params=[Param(_mlflow_key(key), str(own)) for key, own in settings.items()]
        )
        write_atomically(_id_file(self._run, "mlflow"), self._id)

    def log(self, step: int, numbers: Numbers) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_key(name), value, now, step) for name, value in numbers.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self) -> None:
        self._client.set_terminated(self._id)

"""What a run stores about itself at its first launch, and the check that a later launch is the same run."""

import dataclasses
import importlib.metadata
import io
import json
import platform
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vcc_jax.configuration.keys import differences, flatten, show_value, to_plain
from vcc_jax.configuration.user_code import fingerprint
from vcc_jax.data.batch import Summary
from vcc_jax.errors import UserError
from vcc_jax.files import cache_folder, sha256_of, write_atomically
from vcc_jax.runs.run import Run

PACKAGES = ("vcc-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "grain", "pillow")
# Keys that do not change what is learned up to any given step.
FREE_KEYS = {
    "name",
    "file",
    "remat",
    "train.epochs",
    "train.steps",
    "train.log_every",
    "train.checkpoint_every",
}


def describe(config: ConfigDict, classes: tuple[str, ...], positive: int | None) -> dict[str, Any]:
    """The part of config.json that every run has."""
    return {
        "config": to_plain(config),
        "classes": list(classes),
        "positive": positive,
        "preprocessing": to_plain(
            {"image_size": config.data.image_size, "resize": config.data.resize, **config.input}
        ),
        "code": {key: fingerprint(value) for key, value in flatten(config).items() if callable(value)},
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def refuse_foreign_files(run: Run) -> None:
    """A folder that is not a run may be trained into only if nothing in it would be replaced."""
    if run.info_file.exists():
        run.info  # noqa: B018  Raises unless it is ours.
        return
    ours = (run.metrics_file, run.splits_file, run.summary_file, run.code_file, run.events, run.checkpoints)
    if taken := [path.name for path in ours if path.exists()]:
        raise UserError(f"{run.path} is not a run, but already has {', '.join(taken)}. Choose another --out.")


def refuse_changes(run: Run, info: dict[str, Any]) -> None:
    old = run.info
    changes = [
        f"{key} was {show_value(before)} and is now {show_value(after)}"
        for key, (before, after) in differences(old["config"], info["config"]).items()
        if key not in FREE_KEYS
    ]
    changes += [f"the code of {key} has changed" for key in differences(old["code"], info["code"])]
    if "data" in info:
        changes += [
            f"the data differs in its {part}" for part in differences(old.get("data", {}), info["data"])
        ]
    if changes:
        raise UserError(f"{run.path} holds another run: {'; '.join(changes)}. Choose another --out.")


def write_cases(run: Run, cases: list[Any]) -> None:
    rows = [
        {"id": case.id, "split": case.split, "patient": case.patient, "pixels": case.pixels} for case in cases
    ]
    write_atomically(run.splits_file, "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def write_summary(run: Run, summary: Summary) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, **dataclasses.asdict(summary))
    write_atomically(run.summary_file, content.getvalue())


def read_summary(run: Run) -> Summary | None:
    """None for imported weights, whose training data is unknown."""
    if "data" not in run.info:
        return None
    with np.load(run.summary_file) as arrays:
        return Summary(**arrays)


def _trust_mark(path: Path) -> Path:
    return cache_folder("trusted") / sha256_of(path)


def keep_user_file(run: Run, config: ConfigDict) -> None:
    """Copies the user's config file into the run, and remembers that this user has chosen to run it."""
    if "file" in config:
        write_atomically(run.code_file, Path(config.file).read_bytes())
        _trust_mark(run.code_file).touch()


def is_trusted(run: Run) -> bool:
    return _trust_mark(run.code_file).exists()

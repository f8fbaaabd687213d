"""Reads evaluated runs, and finds which of them are one method."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from vcc_jax.configuration.keys import flatten
from vcc_jax.errors import UserError
from vcc_jax.evaluation.predictions import FILE_NAME, Predictions, read_predictions

FORMAT_VERSION = 1
# Two runs with one config are still different methods if these parts of config.json differ.
_INPUTS = {"data": "data", "code": "code", "pretrained": "weights"}


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """A run's predictions on one split. Another tool's file has no settings, and is a method of its own."""

    path: Path
    name: str
    predictions: Predictions
    pretraining: str = "unknown"
    positive_class: str | None = None
    seed: Any = None
    fold: Any = None
    settings: Mapping[str, Any] | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)


def read_run(path: str | Path, split: str | None) -> ScoredRun:
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path}: no such run folder or predictions file.")
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} has no {FILE_NAME}. Run `vcc evaluate {path} --data DATA` first.")
    predictions = _of_split(read_predictions(file), split, file)
    if not (path / "config.json").is_file():
        return ScoredRun(
            path, file.absolute().parent.name if file.name == FILE_NAME else file.stem, predictions
        )
    try:
        return _described(path, predictions, json.loads((path / "config.json").read_bytes()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path / 'config.json'} is not a run's record ({type(error).__name__}: {error}). "
            f"To compare its predictions anyway, give {file} itself."
        ) from None


def group_by_method(runs: Sequence[ScoredRun]) -> dict[str, list[ScoredRun]]:
    """Runs that differ only in seed or fold, under a name that tells them from the other groups."""
    groups: list[list[ScoredRun]] = []
    for run in runs:
        group = next((group for group in groups if _belongs(run, group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    firsts = [group[0] for group in groups]
    names = [_name(run, [other for other in firsts if other.name == run.name]) for run in firsts]
    uses = Counter(names)
    names = [
        f"{name} ({run.path})" if uses[name] > 1 else name for name, run in zip(names, firsts, strict=True)
    ]
    uses = Counter(names)
    names = [f"{name} #{number}" if uses[name] > 1 else name for number, name in enumerate(names, 1)]
    return dict(zip(names, groups, strict=True))


def _of_split(predictions: Predictions, split: str | None, file: Path) -> Predictions:
    held, wanted = set(predictions.splits), (split or "test").lower()
    if held == {""} or (split is None and len(held) == 1):
        return predictions
    if wanted not in held:
        raise UserError(
            f"{file} has no case of the split {wanted!r}, only of {', '.join(map(repr, sorted(held)))}. "
            "Evaluate that split, or choose another with --split."
        )
    if "" in held:
        raise UserError(f"{file}: case {predictions.ids[predictions.splits.index('')]!r} has no split.")
    return predictions.of_split(wanted)


def _described(path: Path, predictions: Predictions, record: dict[str, Any]) -> ScoredRun:
    if record["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {record['format_version']}; this release reads {FORMAT_VERSION}."
        )
    settings = flatten(record["config"])
    seed = settings.pop("seed", None)
    folds = [settings.pop(key) for key in list(settings) if key.split(".")[-1] == "fold"]
    fold = folds[0] if folds else None
    # Each fold trains on other cases, so its data fingerprint says nothing about the method.
    inputs = {
        word: _digest(record.get(key)) for key, word in _INPUTS.items() if key != "data" or fold is None
    }
    sources = dict.fromkeys(PurePath(weights["source"]).name for weights in record["pretrained"])
    positive = None if record["positive"] is None else record["classes"][record["positive"]]
    name = str(settings.get("name") or path.absolute().name)
    return ScoredRun(
        path, name, predictions, ", ".join(sources) or "none", positive, seed, fold, settings, inputs
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _belongs(run: ScoredRun, group: list[ScoredRun]) -> bool:
    alike = run.settings is not None and (run.settings, run.inputs) == (group[0].settings, group[0].inputs)
    # A copy of a run is no further seed.
    return alike and all((run.seed, run.fold) != (other.seed, other.fold) for other in group)


def _name(run: ScoredRun, namesakes: list[ScoredRun]) -> str:
    words = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in (run.settings or {}).items()
        if any(other.settings is not None and other.settings.get(key) != value for other in namesakes)
    ]
    twins = [other for other in namesakes if other.settings == run.settings]
    words += [
        f"({word} {digest})"
        for word, digest in run.inputs.items()
        if any(other.inputs.get(word) != digest for other in twins)
    ]
    return " ".join([run.name, *words])

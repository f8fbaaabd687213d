"""Which evaluation a path stands for, in a comparison or a report."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from vcc_jax.errors import UserError
from vcc_jax.runs.evaluations import KEPT_APART, Evaluation, Kind, read_evaluation
from vcc_jax.runs.run import Run


def kept_evaluations(run: Run) -> list[Evaluation]:
    """Of every kind and age."""
    folders = [run.path, *sorted(run.path.glob(f"{KEPT_APART}/*/"))]
    return [found for folder in folders if (found := read_evaluation(folder))]


def evaluation_for(run: Run, split: str | None = None) -> Evaluation | None:
    """The plain evaluation of the split or, failing that, the only one that covers it. It may be stale.

    Without a `split`, that is the test results or else the run's only evaluation.
    """
    kept = sorted(kept_evaluations(run), key=lambda found: found.is_stale)
    plain = [found for found in kept if found.kind == Kind(split=split or "test")]
    if plain and not plain[0].is_stale:
        return plain[0]
    covering = [found for found in kept if split is None or found.kind.split in (split, "all")]
    current = [found for found in covering if not found.is_stale]
    whole = [found for found in current if found.kind == Kind(split="all")]
    if whole:
        return whole[0]
    if plain:
        return plain[0]
    if len({(found.kind, found.data) for found in current}) == 1:
        return current[0]
    return covering[0] if covering and not current else None


def narrowed(kind: Kind, split: str) -> Kind:
    """The test rows of an evaluation of all splits are of the same kind as a test evaluation."""
    return dataclasses.replace(kind, split=split) if split else kind


def common_kind(kinds: Mapping[Path, Kind]) -> Kind | None:
    """The one kind that these evaluations share. None if there are none."""
    examples = {kind: path for path, kind in kinds.items()}
    if len(examples) > 1:
        (first, first_path), (second, second_path), *_ = examples.items()
        raise UserError(
            f"{first_path} was evaluated on {first.describe()}, but {second_path} on {second.describe()}. "
            "Only evaluations of one kind are shown together. Run `vcc evaluate` on each in the same way, "
            f"and name the runs or their folders in {KEPT_APART}/."
        )
    return next(iter(examples), None)


def label_of(kind: Kind | None) -> str | None:
    """What has to be said beside the scores of any evaluation but the plain one."""
    return None if kind is None or kind.is_plain else f"Not the plain test evaluation: {kind.describe()}."

"""sweep.json: what a sweep stores about itself, and the migration of earlier formats."""

import dataclasses
import re
from pathlib import Path
from typing import Self

from vcc_jax.configuration.keys import differences, show_value
from vcc_jax.runs.formats import FORMAT_VERSION, Stored, read_stored, reading, write_stored
from vcc_jax.runs.identity import changed_settings
from vcc_jax.runs.record import stored_form
from vcc_jax.sweeps.portable import portable
from vcc_jax.sweeps.trials import ListedTrial, Values
from vcc_jax.training.monitor import Monitor

_ADVICE = (
    "Restore it from a copy, or run the sweep into another --out. Its trials, in runs/, still open as runs."
)
_FORMAT_1_CHOICE = re.compile(r"vary .*|the order of vary|metric|seeds|budget")
_FORMAT_1_CODE = re.compile(r"(python:.*) \([0-9a-f]{8}\)")


@dataclasses.dataclass(frozen=True)
class Definition:
    """What must stay the same for a method's earlier trials to count."""

    config: Stored  # Before anything is varied.
    # What is varied, and how a setting is chosen. A beaten setting's checkpoints are gone, so what beat it
    # cannot change. It is empty for a method with a single setting.
    choice: Stored

    def changes_to(self, new: "Definition") -> list[str]:
        """As phrases for a message. A search may grow."""
        choices = differences(self.choice, new.choice)
        old_budget, new_budget = self.choice.get("budget"), new.choice.get("budget")
        if old_budget and new_budget and new_budget > old_budget:
            del choices["budget"]
        varied = [key for group in new.choice.get("the order of vary", ()) for key in group.split("+")]
        return changed_settings(self.config, new.config, ignoring=["seed", *varied]) + [
            f"{key} was {show_value(was)} and is now {show_value(now)}" for key, (was, now) in choices.items()
        ]

    @classmethod
    def from_format_1(cls, flat: Stored) -> Self:
        """Format 1 has the config's keys and the choice's side by side."""
        config: Stored = {"loss": {}}
        choice: Stored = {}
        for key, value in flat.items():
            if _FORMAT_1_CHOICE.fullmatch(key):
                choice[key] = portable(_without_fingerprints(value))
                continue
            *groups, name = key.split(".")
            place = config
            for group in groups:
                place = place.setdefault(group, {})
            place[name] = _without_fingerprints(value)
        return cls(stored_form(config), choice)


def _without_fingerprints(value: object) -> object:
    """The trials' own records tell whether the code has changed."""
    if isinstance(value, list):
        return [_without_fingerprints(item) for item in value]
    code = _FORMAT_1_CODE.fullmatch(value) if isinstance(value, str) else None
    return code[1] if code else value


@dataclasses.dataclass(frozen=True)
class SweepRecord:
    name: str
    description: str
    metric: str
    small: bool
    overrides: Values
    trials: list[ListedTrial]  # The latest launch's.
    # These three hold every method that any launch has run, also those that the latest one left out.
    definitions: dict[str, Definition]  # By the stem of the method's run folders.
    fingerprints: dict[str, dict[str, str]]  # Of the data's parts, by method.
    weights: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Their hashes, by method.
    published_set: str | None = None  # The data set whose published figures were asked for.
    higher_is_better: bool = True  # Of the metric.
    baseline: str | None = None
    slurm_job: str | None = None
    keep_checkpoints: bool = False
    format_version: int = FORMAT_VERSION  # Of the file that it was read from.

    @property
    def criterion(self) -> Monitor:
        return Monitor(self.metric, self.higher_is_better)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Any released format. The file stays as it is until the sweep is next launched."""
        stored = read_stored(path, "a sweep's record", _ADVICE)
        with reading(path, _ADVICE):
            definitions = {
                name: Definition.from_format_1(own) if stored["format_version"] == 1 else Definition(**own)
                for name, own in stored["definitions"].items()
            }
            trials = [
                {key: trial[key] for key in ("name", "method", "setting", "seed", "fold")}
                | {"values": portable(trial["values"])}
                for trial in stored["trials"]
            ]
            overrides = portable(stored["overrides"])
            typed: Stored = {"definitions": definitions, "trials": trials, "overrides": overrides}
            return cls(**{"higher_is_better": stored["metric"] != "loss"} | stored | typed)

    def write(self, path: Path) -> None:
        write_stored(path, dataclasses.asdict(self))

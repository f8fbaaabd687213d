"""The one definition of "the same experiment", for resuming, sweeps, comparisons and reports."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Self

from vcc_jax.configuration.keys import differences, flatten, show_value
from vcc_jax.configuration.schema import Role, keys_with
from vcc_jax.hashing import json_digest
from vcc_jax.runs.formats import Stored
from vcc_jax.runs.record import RunRecord, Weights, stored_form


def settings_of(config: Mapping[str, object], ignoring: Collection[str] = ()) -> Stored:
    """The flat keys of a config that decide what is learned. Keys newer than it have their defaults."""
    flat = flatten(stored_form(config))
    ignored = {*keys_with(Role.INCIDENTAL), *ignoring}
    return {key: value for key, value in flat.items() if key not in ignored}


def _content(weights: Weights) -> object:
    """The identity of pretrained weights, which a file keeps under another name."""
    return (
        weights.target,
        weights.sha256 or weights.source,
        weights.step,
        list(map(_content, weights.earlier)),
    )


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The settings and inputs that decide a run's results, but for seed and fold. Equal experiments are one method."""

    settings: Stored
    inputs: dict[str, str]  # Short digests of its "data", "code", "weights" and "schedule".
    seed: int = dataclasses.field(compare=False)
    fold: int | None = dataclasses.field(compare=False)

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        fold = record.settings.data.fold
        # Each fold has splits of its own, and with them its own numbering of domains.
        data = {
            part: digest
            for part, digest in (record.data or {}).items()
            if fold is None or part not in ("splits", "domains")
        }
        inputs = {
            "data": data,
            "code": record.code,
            "weights": list(map(_content, record.pretrained)),
            "schedule": [
                (entry.at_step, entry.old_steps) for entry in record.extensions if entry.changed_schedule
            ],
        }
        digests = {name: json_digest(value)[:8] for name, value in inputs.items()}
        return cls(settings_of(record.config, keys_with(Role.REPEAT)), digests, record.settings.seed, fold)


def changed_settings(
    old: Mapping[str, object], new: Mapping[str, object], ignoring: Collection[str] = ()
) -> list[str]:
    """How two configs differ in what they learn, as phrases for a message."""
    pairs = differences(settings_of(old, ignoring), settings_of(new, ignoring))
    return [f"{key} was {show_value(was)} and is now {show_value(now)}" for key, (was, now) in pairs.items()]


def changed_data(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """How two sets of data fingerprints differ, as phrases for a message."""
    return [f"the data differs in its {part}" for part in differences(old, new)]

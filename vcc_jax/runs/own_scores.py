"""A run's metrics and loss terms, with the user's code put back under the rules of `runs.code`."""

from collections.abc import Sequence

from vcc_jax.configuration.groups import Nested, read_group
from vcc_jax.configuration.keys import to_nested
from vcc_jax.configuration.schema import MetricConfig, TermConfig
from vcc_jax.runs.code import load_code
from vcc_jax.runs.run import Run


def put(config: Nested, key: str, value: object) -> None:
    *path, last = key.split(".")
    for name in path:
        config = config[name]
    config[last] = value


def _entry(run: Run, group: str, name: str, trust_code: bool) -> Nested:
    config, prefix = to_nested(run.record.config), f"{group}.{name}."
    # No score depends on a term's schedule.
    keys = [key for key in run.record.code if key.startswith(prefix) and key != f"{prefix}schedule"]
    for key, value in (load_code(run, keys, trust_code) if keys else {}).items():
        put(config, key, value)
    return config[group][name]


def metrics_of(run: Run, names: Sequence[str], trust_code: bool) -> dict[str, MetricConfig]:
    return {name: read_group(MetricConfig, _entry(run, "metrics", name, trust_code)) for name in names}


def term_of(run: Run, name: str, trust_code: bool) -> TermConfig:
    return read_group(TermConfig, _entry(run, "loss", name, trust_code))

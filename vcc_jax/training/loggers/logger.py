"""What a logger is given."""

from collections.abc import Mapping
from typing import Protocol

Numbers = Mapping[str, float]
Settings = Mapping[str, object]  # The config's flat keys, as `disclosure.shared_settings` gives them.


class Logger(Protocol):
    """A user's logger needs only `log`."""

    def start(self, settings: Settings) -> None: ...

    def log(self, step: int, numbers: Numbers) -> None: ...

    def close(self) -> None: ...


def run_name(settings: Settings) -> str:
    """A run's folder may be named after anything, so its name comes from the config."""
    fold = "" if settings["data.fold"] is None else f"-fold{settings['data.fold']}"
    return f"{settings['name']}-seed{settings['seed']}{fold}"


def numbers_in(line: Mapping[str, object]) -> Numbers:
    """Of a line of metrics.jsonl: all but its step, its time and what is undefined."""
    return {name: value for name, value in line.items() if isinstance(value, float)}

"""Applies `key=value` overrides."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from vcc_jax.configuration.defaults import term
from vcc_jax.configuration.keys import flatten, to_nested
from vcc_jax.configuration.removals import drop_removed
from vcc_jax.errors import UserError, suggest
from vcc_jax.resolution.signatures import optional_keys, where_it_belongs

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_TERM_KEY = re.compile(r"loss\.(\w+)\.(\w+)")


def _literal(text: str) -> Any:
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        return text


def _parse(text: str, current: Any) -> Any:
    """Reads typed text as the kind of value that the key holds."""
    if isinstance(current, str):
        return text
    value = _literal(text)
    if isinstance(current, tuple) and not isinstance(value, tuple | list | dict):
        return () if value in (None, "") else tuple(_literal(part) for part in text.strip("()[]").split(","))
    return value


def _checked(key: str, value: Any, current: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if isinstance(current, bool):
        if value not in (True, False):
            raise UserError(f"{key} must be true or false, not {value!r}.")
        return bool(value)
    if isinstance(current, float) and is_number:
        return float(value)
    if isinstance(current, int | float) and not is_number and value is not None and key != "data.image_size":
        raise UserError(f"{key} must be a number, not {value!r}.")
    if isinstance(current, dict) and not isinstance(value, dict | None):
        raise UserError(f"{key} is a group of keys: {', '.join(f'{key}.{name}' for name in current)}.")
    return value


def _current(config: dict[str, Any], key: str) -> tuple[dict[str, Any], Any]:
    """The group that holds a key, and the key's value or else its default."""
    *path, last = key.split(".")
    group: Any = config
    for name in path:
        group = group.get(name) if isinstance(group, dict) else None
    if not isinstance(group, dict):
        raise UserError(f"Unknown key {key!r}. {suggest(key, flatten(config))}")
    if last in group:
        return group, group[last]
    optional = optional_keys(config, path)
    if optional is None or last in optional:
        return group, to_nested((optional or {}).get(last))
    known = [*flatten(config), *(".".join([*path, name]) for name in optional)]
    raise UserError(f"Unknown key {key!r}. {where_it_belongs(path, last) or suggest(key, known)}")


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Changes nested dicts in place. Naming a function adds a loss term, and None removes a term or stage."""
    for key, value in overrides.items():
        if (match := _TERM_KEY.fullmatch(key)) and match[2] == "function":
            old = config["loss"].get(match[1]) or term(value)
            if old["function"] != value:  # The old function's options do not carry over.
                old = {name: old[name] for name in ("weight", "schedule", "output") if name in old}
            config["loss"][match[1]] = old | {"function": value}
    # These two decide which other keys there are.
    for key in sorted(overrides, key=lambda key: key not in ("model.network", "input.kind")):
        group, current = _current(config, key)
        value = _parse(overrides[key], current) if isinstance(overrides[key], str) else overrides[key]
        group[key.rpartition(".")[2]] = _checked(key, to_nested(value), current)
    drop_removed(config)

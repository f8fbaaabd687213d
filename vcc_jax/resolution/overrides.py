"""Applies `key=value` overrides."""

import ast
import re
from collections.abc import Mapping

from ml_collections import ConfigDict

from vcc_jax.configuration.defaults import augmentation, term
from vcc_jax.configuration.groups import is_left_open, takes_any_name
from vcc_jax.configuration.keys import Nested, flatten, to_nested
from vcc_jax.configuration.limits import Option, checked, unknown_key
from vcc_jax.configuration.removals import drop_removed
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.resolution.signatures import open_keys, where_it_belongs

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_FUNCTION_KEY = re.compile(r"(loss|augment)\.(\w+)\.function")
_ENTRY_KEY = re.compile(r"(loss|augment|metrics|stages)\.\w+")
_DECIDING_KEYS = ("model.network", "input.kind")  # They decide which other keys there are.
_KEPT_BY_A_NEW_FUNCTION = ("weight", "schedule", "output")


def _literal(text: str) -> object:
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        return text


def _parse(text: str, current: object) -> object:
    """Reads typed text as the kind of value that the key holds."""
    if isinstance(current, str):
        return text
    value = _literal(text)
    if not isinstance(current, tuple) or isinstance(value, tuple | list | dict):
        return value
    if value in (None, ""):
        return ()
    return tuple(_literal(part) for part in text.strip("()[]").split(","))


def _of_the_same_kind(key: str, value: object, current: object) -> object:
    """A flag stays a flag, a number a number and a group a group, also where no limit says so."""
    if isinstance(current, bool):
        if value not in (True, False):
            raise UserError(f"{key} must be true or false, not {value!r}.")
        return bool(value)
    if isinstance(current, int | float) and value is not None and key != "data.image_size":
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise UserError(f"{key} must be a number, not {value!r}.")
        return float(value) if isinstance(current, float) else value
    if isinstance(current, dict) and not isinstance(value, dict | None):
        raise UserError(f"{key} is a group of keys: {', '.join(f'{key}.{name}' for name in current)}.")
    return value


def _group_at(config: Nested, path: list[str]) -> Nested | None:
    group = config
    for name in path:
        if not isinstance(group.get(name), dict):
            return None
        group = group[name]
    return group


def _override(config: Nested, key: str, given: object) -> None:
    *path, name = key.split(".")
    group = _group_at(config, path)
    if group is None:
        raise unknown_key(key, flatten(config))
    is_present = name in group or takes_any_name(Config, path)
    options = {} if is_present and not is_left_open(Config, [*path, name]) else open_keys(config, path)
    if not is_present and options is not None and name not in options:
        known = [*flatten(config), *(".".join([*path, option]) for option in options)]
        raise unknown_key(key, known, where_it_belongs(path, name))
    option = (options or {}).get(name, Option())
    current = group.get(name, to_nested(option.default))
    value = _parse(given, current) if isinstance(given, str) else given
    group[name] = _of_the_same_kind(key, to_nested(value), current)
    checked(key, group[name], option.annotation)


def _set_function(config: Nested, group: str, name: str, function: object) -> None:
    """Adds the entry if there is none of that name. Another function's options do not carry over."""
    if not isinstance(function, str) and not callable(function):
        raise UserError(
            f"{group}.{name}.function must be a function or a shipped one's name, not {function!r}."
        )
    entry = config[group].get(name)
    if not isinstance(entry, dict):
        entry = term(function) if group == "loss" else augmentation(function)
    if entry["function"] != function:
        entry = {key: entry[key] for key in _KEPT_BY_A_NEW_FUNCTION if key in entry}
    config[group][name] = entry | {"function": function}


def _is_whole_entry(key: str, value: object) -> bool:
    """Such as "loss.mine" with what `vcc_jax.term` returns."""
    return bool(_ENTRY_KEY.fullmatch(key)) and isinstance(value, Mapping | ConfigDict)


def apply_overrides(config: Nested, overrides: Mapping[str, object]) -> None:
    """Changes nested dicts in place. Naming a function adds a term or augmentation, and None removes an entry."""
    entries = {key: value for key, value in overrides.items() if _is_whole_entry(key, value)}
    for key, entry in entries.items():
        group, name = key.split(".")
        config[group][name] = to_nested(entry)
    overrides = {key: value for key, value in overrides.items() if key not in entries}
    for key, value in overrides.items():
        if match := _FUNCTION_KEY.fullmatch(key):
            _set_function(config, match[1], match[2], value)
    for key in sorted(overrides, key=lambda key: key not in _DECIDING_KEYS):
        _override(config, key, overrides[key])
    drop_removed(config)

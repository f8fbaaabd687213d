"""Finds a preset or a user's file, and resolves it into a checked config."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from ml_collections import ConfigDict

from vcc_jax.configuration.groups import with_defaults
from vcc_jax.configuration.keys import Nested, to_config, to_nested
from vcc_jax.configuration.schema import Config
from vcc_jax.configuration.user_code import blame, run_file
from vcc_jax.errors import UserError, choose
from vcc_jax.files import local_path
from vcc_jax.resolution.overrides import apply_overrides

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the presets inside the package; a checkout holds them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

ConfigSource: TypeAlias = str | Path | ConfigDict | Config | Mapping[str, object]


def files_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def list_configs(folder: Path = CONFIGS) -> dict[str, str]:
    """Each preset's name and what it is."""
    docstrings = {
        name: ast.get_docstring(ast.parse(path.read_bytes())) for name, path in files_in(folder).items()
    }
    return {name: (text or "").partition("\n")[0] for name, text in docstrings.items()}


def find_file(source: str | Path, folder: Path, what: str) -> Path:
    """A user's Python file, or the shipped file of that name."""
    if Path(source).suffix != ".py":
        return choose(files_in(folder), str(source), what)
    if not local_path(source).is_file():
        raise UserError(f"{source}: no such file.")
    return Path(source)


def _read(source: str | Path) -> Nested:
    path = find_file(source, CONFIGS, "preset")
    module = run_file(path)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no get_config().")
    config = blame(path, module.get_config)
    if not isinstance(config, Mapping | ConfigDict):
        raise UserError(f"{path}: get_config() must return the config, not {type(config).__name__}.")
    written: Nested = to_nested(config) | {"name": path.stem}
    if path.parent != CONFIGS:
        written["file"] = str(path.absolute())
    return written


def _written(source: ConfigSource, overrides: Mapping[str, object] | None) -> Nested:
    """A copy of the source's keys, with the defaults of those that it lacks, and then the overrides."""
    if isinstance(source, str | Path):
        given = _read(source)
    else:
        given = to_nested(source.written if isinstance(source, Config) else source)
    if "model" not in given:
        raise UserError("The config has no model. Start from vcc_jax.get_config(PRESET).")
    written = with_defaults(Config, given)
    if written["file"] is None:
        del written["file"]
    apply_overrides(written, overrides or {})
    return written


def get_config(source: ConfigSource, overrides: Mapping[str, object] | None = None) -> ConfigDict:
    """A new config from a preset's name, a Python file with `get_config()`, or another config.

    `overrides` maps keys such as "train.epochs" to values, or to text as typed on the command line.
    """
    return to_config(Config.draft(_written(source, overrides)).written)


def load_config(source: ConfigSource, overrides: Mapping[str, object] | None = None) -> Config:
    """As `get_config`, but frozen and typed, as the package itself reads it."""
    return Config.of(to_config(_written(source, overrides)))  # A ConfigDict puts the keys in one order.

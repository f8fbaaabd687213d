"""Finds a preset or a user's file, and resolves it into a checked config."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from vcc_jax.configuration.checks import check
from vcc_jax.configuration.keys import to_config, to_nested
from vcc_jax.configuration.overrides import apply_overrides
from vcc_jax.configuration.user_code import blame, run_file
from vcc_jax.errors import UserError, choose
from vcc_jax.files import local_path

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the presets inside the package; a checkout holds them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

ConfigSource: TypeAlias = str | Path | ConfigDict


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


def _read(source: str | Path) -> dict[str, Any]:
    path = find_file(source, CONFIGS, "preset")
    module = run_file(path)
    if not hasattr(module, "get_config"):
        raise UserError(f"{path} has no get_config().")
    config = blame(path, module.get_config)
    if not isinstance(config, Mapping | ConfigDict):
        raise UserError(f"{path}: get_config() must return the config, not {type(config).__name__}.")
    return (
        to_nested(config)
        | {"name": path.stem}
        | ({} if path.parent == CONFIGS else {"file": str(path.absolute())})
    )


def get_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A new config from a preset's name, a Python file with `get_config()`, or another config.

    `overrides` maps keys such as "train.epochs" to values, or to text as typed on the command line.
    """
    config = _read(source) if isinstance(source, str | Path) else {"name": "custom"} | to_nested(source)
    config.setdefault("loss", {})
    apply_overrides(config, overrides or {})
    check(config)
    return to_config(config)

"""Running a user's config file, and noticing when the code that it passes has changed."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from vcc_jax.errors import UserError
from vcc_jax.files import sha256_of


def run_file(path: Path) -> ModuleType:
    """The file as a module. It runs once for each content, so its functions keep sharing a compilation."""
    name = f"vcc_config_{path.stem}_{sha256_of(path)[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.absolute())
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.absolute().parent))  # It may import its neighbours, as a script can.
        try:
            # Compiled here because a cached .pyc misses an edit made within the same second.
            blame(path, lambda: exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(module)))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.pop()
    return sys.modules[name]


def blame(path: Path, action: Callable[[], Any]) -> Any:
    """Runs code from a user's file. A failure becomes one message with the file and line."""
    try:
        return action()
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error


def name_of(code: Callable[..., Any]) -> str:
    if isinstance(code, functools.partial):
        return f"partial({name_of(code.func)})"
    return getattr(code, "__qualname__", type(code).__qualname__)


def _describe(code: Any) -> str:
    """Text that changes with the code's behaviour, but not with its comments or the config's other keys."""
    if isinstance(code, functools.partial):
        return _describe(code.func) + repr((code.args, code.keywords))
    if not (inspect.isfunction(code) or inspect.isclass(code)):
        return _describe(type(code)) + repr(getattr(code, "__dict__", ""))
    cells = [cell.cell_contents for cell in getattr(code, "__closure__", None) or ()]
    parts = [repr([value for value in cells if isinstance(value, str | int | float | tuple)])]
    if inspect.isfunction(code) and ("<" in code.__qualname__ or not _file_of(code)):
        constants = [value for value in code.__code__.co_consts if not inspect.iscode(value)]
        parts.append(_source(code) or repr((code.__code__.co_code, constants)))
    if path := _file_of(code):
        nodes = ast.parse(path.read_bytes()).body
        parts += [ast.dump(node) for node in nodes if getattr(node, "name", None) != "get_config"]
    if inspect.isclass(code) and ("<" in code.__qualname__ or not path):
        parts.append(_source(code) or code.__qualname__)
    return "\n".join(parts)


def _file_of(code: Any) -> Path | None:
    """The module that defines the code. A script or notebook holds much else, so it does not count."""
    name = getattr(sys.modules.get(code.__module__), "__file__", None)
    return Path(name) if name and name.endswith(".py") and code.__module__ != "__main__" else None


def _source(code: Any) -> str | None:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return None


def fingerprint(code: Callable[..., Any]) -> str:
    return hashlib.sha256(_describe(code).encode()).hexdigest()

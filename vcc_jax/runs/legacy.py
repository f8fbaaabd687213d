"""The fingerprints of user code that format 1 stored. They miss neighbours and some bound values."""

import ast
import functools
import hashlib
import inspect
import sys
from pathlib import Path
from types import FunctionType


def _describe(code: object) -> str:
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


def _file_of(code: object) -> Path | None:
    """The module that defines the code. A script or notebook holds much else, so it does not count."""
    name = getattr(sys.modules.get(code.__module__), "__file__", None)
    return Path(name) if name and name.endswith(".py") and code.__module__ != "__main__" else None


def _source(code: FunctionType | type) -> str | None:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return None


def released_fingerprint(code: object) -> str:
    return hashlib.sha256(_describe(code).encode()).hexdigest()


def held_an_address(code: object) -> bool:
    """Whether a place in memory went into its fingerprint, which no other process can then match."""
    return " at 0x" in _describe(code)

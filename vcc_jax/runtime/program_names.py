"""A name for a program that is known without tracing it, and that changes whenever the program could.

Only programs that are wholly this package's get one. A user's code may read files or variables that no name shows.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax

import vcc_jax
from vcc_jax.parallel import usable_cores

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "einops", "numpy")
_TRUSTED = {"vcc_jax", "jaxtyping", "ml_collections", "grain", *_LIBRARIES, *sys.stdlib_module_names}
_TRACED_PACKAGES = tuple(f"vcc_jax.{name}." for name in ("batches", "layers", "losses", "models", "ops"))
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "VCC_KERNELS")

# The metadata of a dataclass's field that does not shape the program.
NOT_IN_NAME = {"names_program": False}


class _Foreign(Exception):
    pass


def _is_foreign(code: object) -> bool:
    # A wrapper may copy the `__module__` of what it wraps, but not its globals.
    module = (
        code.__globals__.get("__name__") if inspect.isfunction(code) else getattr(code, "__module__", None)
    )
    return (module or "builtins").partition(".")[0] not in _TRUSTED and "namedtuple" not in str(module)


def _described(value: object) -> object:
    """As plain values, whose `repr` is the same in every process."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, Mapping):
        return [(_described(key), _described(item)) for key, item in value.items()]
    if isinstance(value, functools.partial):
        return _described((value.func, value.args, value.keywords))
    if inspect.isfunction(value) or inspect.isclass(value):
        if not value.__module__.startswith("vcc_jax.") or "<" in value.__qualname__:
            raise _Foreign
        return value.__module__, value.__qualname__
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.metadata != NOT_IN_NAME]
        return _described((type(value), [getattr(value, name) for name in fields if name != "parent"]))
    raise _Foreign


def _members(holder: object) -> Iterator[object]:
    for member in vars(holder).values():
        for each in member.values() if type(member) is dict else [member]:
            yield each.func if isinstance(each, functools.partial) else each


def _is_patched() -> bool:
    """Whether the running program has put its own code into one of our modules, classes or registries."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_TRACED_PACKAGES)]
    members = [member for module in modules for member in _members(module)]
    classes = {each for each in members if inspect.isclass(each) and each.__module__.startswith("vcc_jax.")}
    members += [member for each in classes for member in _members(each)]
    return any(callable(member) and _is_foreign(member) for member in members)


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(vcc_jax.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Of the code as it was imported, and not as someone has edited it since.
_source_digest()


@functools.cache
def _processor() -> list[str]:
    """A home folder may be shared by machines whose processors have different instructions."""
    file = Path("/proc/cpuinfo")
    lines = file.read_text().partition("\n\n")[0].splitlines() if file.exists() else []
    return [platform.platform(), *(line for line in lines if line.startswith(("flags", "Features", "model")))]


@functools.cache
def _versions() -> list[str]:
    return [importlib.metadata.version(name) for name in _LIBRARIES]


def compiler_facts(devices: tuple[jax.Device, ...]) -> object:
    """All besides the program that decides what the compiler makes of it."""
    hardware = [(device.id, device.device_kind, device.client.platform_version) for device in devices]
    settings = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    variables = [os.environ.get(name) for name in _VARIABLES]
    return _versions(), hardware, _processor(), usable_cores(), sorted(settings.items()), variables


def program_name(recipe: object) -> str | None:
    """`recipe` is all that the traced function is made from. None if it holds the user's code or arrays."""
    try:
        described = _described(recipe)
    except _Foreign:
        return None
    return None if _is_patched() else digest_of(_source_digest(), _versions(), described)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

"""Running a user's config file, together with the neighbours that it imports."""

import builtins
import contextlib
import functools
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Self, TypeVar

from vcc_jax.errors import UserError
from vcc_jax.user_code.sources import Source, find_source, is_installed, with_imports

# The module name of a config file. The file's own name could be that of a library which it imports.
CONFIG_MODULE = "user_config"

T = TypeVar("T")


class Bundle(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Modules that import each other from a package of their own, so that namesakes elsewhere stay apart."""

    def __init__(self, package: str, sources: Iterable[Source], closed: bool) -> None:
        self.package = package
        self.closed = closed  # If so, its packages import no other file from their folders.
        self.sources = {source.name: source for source in sources}

    @classmethod
    def of(cls, sources: Sequence[Source], closed: bool = False) -> "Bundle":
        """Modules run once for each content, so that their functions keep sharing a compilation."""
        package = f"vcc_user_{hashlib.sha256(repr((sources, closed)).encode()).hexdigest()[:12]}"
        return _install(package, sources, closed)

    @classmethod
    def installed(cls) -> tuple[Self, ...]:
        """Pickle these ahead of the user's functions, which another process then finds in them."""
        return tuple(finder for finder in sys.meta_path if isinstance(finder, cls))

    def __reduce__(self) -> tuple[object, ...]:
        return _install, (self.package, list(self.sources.values()), self.closed)

    def module(self, name: str) -> ModuleType:
        """One of these modules, or else an installed one."""
        return importlib.import_module(f"{self.package}.{name}" if name in self.sources else name)

    def source_of(self, full_name: str) -> Source | None:
        package, _, name = full_name.partition(".")
        return self.sources.get(name) if package == self.package else None

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname == self.package:
            return importlib.machinery.ModuleSpec(fullname, None, is_package=True)
        if not (source := self.source_of(fullname)):
            return None
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=str(source.path))
        spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = [] if self.closed else [str(source.path.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.source_of(module.__name__)
        assert source is not None
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source.text, source.path, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """What an import statement in these modules does."""
        top = name.partition(".")[0]
        if level or top not in self.sources:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", fromlist=fromlist)
        return module if fromlist else self.module(top)


def _install(package: str, sources: Iterable[Source], closed: bool) -> Bundle:
    for bundle in Bundle.installed():
        if bundle.package == package:
            return bundle
    bundle = Bundle(package, sources, closed)
    sys.meta_path.insert(0, bundle)
    return bundle


def with_neighbours(start: Source) -> list[Source]:
    """A config file, then the modules that it imports from its folder."""
    return with_imports(start, lambda name: find_source(name, [start.folder]))


def run_file(path: Path) -> ModuleType:
    """The file as a module."""
    bundle = Bundle.of(with_neighbours(Source.read(CONFIG_MODULE, path)))
    folder = str(path.absolute().parent)
    sys.path.append(folder)  # For neighbours that no import statement names, or that are compiled.
    try:
        return blame(path, lambda: bundle.module(CONFIG_MODULE))
    finally:
        sys.path.remove(folder)


def source_of(module: ModuleType | None) -> Source | None:
    """None if it is installed. A script or notebook holds much besides code, so it has none either."""
    if module is None or module.__name__ in ("__main__", "__mp_main__"):
        return None
    loader = getattr(module, "__loader__", None)
    if isinstance(loader, Bundle):
        return loader.source_of(module.__name__)
    path = Path(getattr(module, "__file__", None) or "")
    if path.suffix != ".py" or not path.is_file() or is_installed(path):
        return None
    source = Source.read(module.__name__, path)
    is_named_by_place = source.path.as_posix().endswith(f"/{source.relative_path}")
    return source if is_named_by_place else Source.read(path.stem, path)


def with_local_imports(start: Source, whole: bool, loaded: Mapping[str, Source]) -> list[Source]:
    """A module, then the user's modules that it imports from anywhere. `whole` is as in `syntax_of`."""
    folders = [start.folder, *(Path(entry) for entry in sys.path if not is_installed(Path(entry)))]
    return with_imports(start, lambda name: loaded.get(name) or find_source(name, folders), whole)


def sources_behind(module: ModuleType, whole: bool) -> list[Source]:
    """The same for a module that has run. A bundle's files count as they were when it read them."""
    if not (start := source_of(module)):
        return []
    loader = getattr(module, "__loader__", None)
    return with_local_imports(start, whole, loader.sources if isinstance(loader, Bundle) else {})


def blame(path: Path, action: Callable[[], T]) -> T:
    """Runs code from a user's file. A failure becomes one message with the file and line."""
    try:
        return action()
    except UserError:
        raise
    except Exception as error:
        places = [str(path)]
        for frame, line in traceback.walk_tb(error.__traceback__):
            file = Path(frame.f_code.co_filename)
            if isinstance(frame.f_globals.get("__loader__"), Bundle):
                places.append(f"{path if file == path.absolute() else file}, line {line}")
        raise UserError(f"{places[-1]}: {type(error).__name__}: {error}") from error


def _package_of(code: object) -> str:
    if isinstance(code, functools.partial):
        return _package_of(code.func)
    return (getattr(code, "__module__", None) or "").partition(".")[0]


def _is_users(frame: FrameType, package: str) -> bool:
    """`package` is that of the code which the config names. The user may have installed it."""
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
    if file.startswith("<"):  # Typed in, or generated by a library.
        return module == "__main__"
    is_theirs = module.partition(".")[0] == package and package not in ("vcc_jax", "jax", "flax", "optax")
    return is_theirs or not is_installed(Path(file))


@contextlib.contextmanager
def blaming(
    subject: str, code: object, advise: Callable[[Exception], str] = lambda error: ""
) -> Iterator[None]:
    """A failure in the user's own code becomes one message with the file and line. Any other stays as it is."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # The first frames are this function's and that of the `with` statement.
        frames = list(traceback.walk_tb(error.__traceback__))[2:]
        own = [(frame, line) for frame, line in frames if _is_users(frame, _package_of(code))]
        if not own:
            raise
        frame, line = own[-1]
        cause, advice = str(error), advise(error)
        if advice:
            cause = f"{cause.splitlines()[0].rstrip('.')}. {advice}"
        place = f"{frame.f_code.co_filename}, line {line}"
        raise UserError(f"{place}, in {subject}: {type(error).__name__}: {cause}") from error


def place_of(function: Callable[..., object]) -> str:
    """Such as "loss.py, line 4: ", where the user's function starts. Empty for any other code."""
    if isinstance(function, functools.partial):
        return place_of(function.func)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_installed(Path(code.co_filename)):
        return ""
    return f"{code.co_filename}, line {code.co_firstlineno}: "


def name_of(code: object) -> str:
    if isinstance(code, functools.partial):
        return f"partial({name_of(code.func)})"
    return getattr(code, "__qualname__", type(code).__qualname__)

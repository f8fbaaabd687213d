"""The user's code in a run: its fingerprints, the copy that the run keeps, and whether that may be run."""

import ast
import functools
import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from vcc_jax.configuration.groups import Nested, read_group
from vcc_jax.configuration.keys import flatten, holds_code, to_nested, without_logger_objects
from vcc_jax.configuration.schema import Config, MetricConfig, TermConfig
from vcc_jax.errors import UserError
from vcc_jax.files import cache_folder, write_atomically
from vcc_jax.runs.fingerprints import Fingerprint, fingerprint, is_importable, is_library
from vcc_jax.runs.formats import reading
from vcc_jax.runs.legacy import held_an_address, released_fingerprint
from vcc_jax.runs.run import Run
from vcc_jax.user_code.bundle import (
    CONFIG_MODULE,
    Bundle,
    blame,
    name_of,
    run_file,
    source_of,
    sources_behind,
    with_local_imports,
    with_neighbours,
)
from vcc_jax.user_code.sources import Source, syntax_of

Files = dict[Path, bytes]

_PREFIX = "sha256:"  # Format 1's fingerprints have none.
# For each key of `_REOPENED` that holds code: "module:name", or else that `get_config` makes it.
_INDEX, _FROM_GET_CONFIG = "model.json", "get_config"
_SCORING = ("loss.", "metrics.")
_REOPENED = ("model.", *_SCORING)  # What a trained run may need again.
# The terms and metrics that this process has trained with, by fingerprint. A script's own have no copy in the run.
_LIVE_CODE: dict[str, object] = {}
_ADVICE = "Open it with vcc_jax.load(run, network=TheClass), and give any other code in `overrides`."


def _code_in(config: Config) -> dict[str, object]:
    flat = flatten(without_logger_objects(config.written))
    return {key: value for key, value in flat.items() if holds_code(value)}


def code_of(config: Config) -> dict[str, str]:
    """The fingerprint of each key that holds code."""
    code = _code_in(config)
    digests = {key: _PREFIX + fingerprint(value) for key, value in code.items()}
    _LIVE_CODE.update({digests[key]: value for key, value in code.items() if key.startswith(_SCORING)})
    return digests


def _is_made_by(module: ModuleType, key: str, value: object) -> bool:
    """Whether a config file's `get_config` gives this value."""
    made = flatten(blame(Path(module.__file__ or ""), module.get_config))
    return fingerprint(made.get(key)) == fingerprint(value)


def _matches_copy(run: Run, config: Config, key: str, value: object) -> bool | None:
    """Whether the run's copy of the config file, put in the file's place, gives this value. None if unknown."""
    if config.file is None or not run.code_file.is_file():
        return None
    file, text = Path(config.file).absolute(), run.code_file.read_bytes()
    if not _is_made_by(run_file(file), key, value):  # A script has set it.
        return None
    if ast.dump(syntax_of(text, whole=True)) == ast.dump(syntax_of(file.read_bytes(), whole=True)):
        return True
    if not _trust_mark(run, {run.code_file: text}).exists():
        return None
    bundle = Bundle.of(with_neighbours(Source(CONFIG_MODULE, file, text)))
    try:
        return _is_made_by(blame(run.code_file, lambda: bundle.module(CONFIG_MODULE)), key, value)
    except UserError:  # What it needed has moved since.
        return None


def _is_as_in_format_1(run: Run, config: Config, key: str, value: object) -> bool:
    if key not in run.record.code:  # That format knew only of functions and classes.
        return not callable(value)
    if (getattr(value, "__module__", None) or "").startswith("vcc_jax."):
        return True
    matches_copy = _matches_copy(run, config, key, value)
    if held_an_address(value) and matches_copy is not None:
        return matches_copy
    return matches_copy is not False and run.record.code[key] == released_fingerprint(value)


def code_changes(run: Run, config: Config) -> list[str]:
    """How a config's code differs from the run's, as phrases for a message."""
    stored, code = run.record.code, _code_in(config)

    def is_same(key: str) -> bool:
        if key not in code:
            return False
        if stored.get(key, "").startswith(_PREFIX):
            return stored[key] == _PREFIX + fingerprint(code[key])
        return _is_as_in_format_1(run, config, key, code[key])

    return [f"the code of {key} has changed" for key in sorted(stored.keys() | code) if not is_same(key)]


def _trust_mark(run: Run, files: Files) -> Path:
    """It stands for the names and contents of all files together, wherever the run is."""
    digests = {
        path.relative_to(run.path).as_posix(): hashlib.sha256(text).hexdigest()
        for path, text in files.items()
    }
    if files.keys() == {run.code_file}:
        return cache_folder("trusted") / digests[run.code_file.name]
    return cache_folder("trusted") / hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _reference(key: str, value: object, file: Path | None) -> str | None:
    """How the copy can make a value again, if it can."""
    if is_importable(value):
        module = sys.modules[value.__module__]
        if source := source_of(module):
            return f"{_name_in_copy(source, file)}:{name_of(value)}"
        if is_library(module):
            return f"{module.__name__}:{name_of(value)}"
    # The config may have been changed since its file made it.
    if file and _is_made_by(run_file(file), key, value):
        return _FROM_GET_CONFIG
    return None


def _name_in_copy(source: Source, file: Path | None) -> str:
    """A config file that the run's own has merely started from is copied under a name of its own."""
    if source.name == CONFIG_MODULE and source.path != file:
        return f"config_{hashlib.sha256(source.text).hexdigest()[:8]}"
    return source.name


def _files_of(run: Run, config: Config) -> Files:
    file = Path(config.file) if config.file else None
    code = _code_in(config)
    sources = with_local_imports(Source.read(CONFIG_MODULE, file), whole=True, loaded={}) if file else []
    # Later ones replace earlier namesakes. The model's come last, because prediction runs them.
    for key in sorted(code, key=lambda key: key.startswith("model.")):
        for module in Fingerprint(code[key]).modules:
            sources += sources_behind(module, whole=True)
    files: Files = {}
    for source in sources:
        name = _name_in_copy(source, file)
        place = source.relative_path if name == source.name else f"{name}.py"
        files[run.code_file if name == CONFIG_MODULE else run.code_folder / place] = source.text
    references = {
        key: _reference(key, value, file) for key, value in code.items() if key.startswith(_REOPENED)
    }
    if references and (files or any(references.values())):
        files[run.code_folder / _INDEX] = (json.dumps(references, indent=2) + "\n").encode()
    return files


def _kept_files(run: Run) -> Files:
    paths = [run.code_file, run.code_folder / _INDEX, *sorted(run.code_folder.rglob("*.py"))]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def keep_code(run: Run, config: Config) -> None:
    """Copies the user's config file and modules into the run, and remembers that this user has run them."""
    if not (files := _files_of(run, config)):
        return
    for path, text in files.items():
        write_atomically(path, text)
    for path in _kept_files(run).keys() - files.keys():
        path.unlink()
    _trust_mark(run, files).touch()


def _open_copy(run: Run, trust_code: bool) -> tuple[Bundle, dict[str, str | None] | None]:
    """The copy's modules, none of which has run yet, and its index."""
    files = _kept_files(run)
    index = files.get(run.code_folder / _INDEX)
    sources = [
        Source(_module_name(run, path), path.absolute(), text)
        for path, text in files.items()
        if path.suffix == ".py"
    ]
    if index is None and run.code_file in files:  # Format 1 finds the neighbours that were put beside it.
        sources = with_neighbours(Source(CONFIG_MODULE, run.code_file.absolute(), files[run.code_file]))
        files = {run.path / source.relative_path: source.text for source in sources}
    if files and not (trust_code or _trust_mark(run, files).exists()):
        names = ", ".join(str(path) for path in files)
        raise UserError(
            f"{run} needs to run code that was not trained with here: {names}. Read it, then pass --trust-code."
        )
    bundle = Bundle.of(sources, closed=True)
    with reading(run.code_folder / _INDEX, _ADVICE):
        return bundle, None if index is None else dict(json.loads(index))


def _module_name(run: Run, path: Path) -> str:
    if path == run.code_file:
        return CONFIG_MODULE
    return ".".join(path.relative_to(run.code_folder).with_suffix("").parts).removesuffix(".__init__")


def load_code(run: Run, keys: Sequence[str], trust_code: bool) -> dict[str, object]:
    """The values of keys of the model, terms or metrics that hold code: this process's own, or the run's copy."""
    stored = {key: run.record.code.get(key, "") for key in keys if key.startswith(_SCORING)}
    live = {
        key: _LIVE_CODE[digest]
        for key, digest in stored.items()
        if digest in _LIVE_CODE
        and digest == _PREFIX + fingerprint(_LIVE_CODE[digest])  # It may have been changed.
    }
    others = [key for key in keys if key not in live]
    return live | (_load_from_copy(run, others, trust_code) if others else {})


def _load_from_copy(run: Run, keys: Sequence[str], trust_code: bool) -> dict[str, object]:
    bundle, index = _open_copy(run, trust_code)
    if index is None:
        index = dict.fromkeys(keys, _FROM_GET_CONFIG) if bundle.sources else {}
    if lost := [key for key in keys if not index.get(key)]:
        raise UserError(f"{run} has no copy of {', '.join(lost)}, which was defined in Python. {_ADVICE}")

    def load(key: str) -> object:
        if index[key] == _FROM_GET_CONFIG:
            return flatten(bundle.module(CONFIG_MODULE).get_config())[key]
        module, _, name = str(index[key]).partition(":")
        return functools.reduce(getattr, name.split("."), bundle.module(module))

    try:
        return blame(run.code_file, lambda: {key: load(key) for key in keys})
    except UserError as error:
        raise UserError(f"The code in {run} does not run ({error}). {_ADVICE}") from error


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

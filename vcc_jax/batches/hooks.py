"""A function of a config, a loss term or an augmentation, together with its options."""

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np

from vcc_jax.configuration.limits import Option, check_options
from vcc_jax.errors import UserError, suggest
from vcc_jax.user_code.blame import blaming, name_of, place_of

log = logging.getLogger(__name__)

# A hook's options, with None in the place of each value that is fixed in the compiled step.
TracedOptions = dict[str, Any]

T = TypeVar("T")

# The functions that were seen to need their options as plain values, as `if margin > 0` does.
_READ_THEIR_OPTIONS: list[Callable[..., object]] = []
_POSITIONAL = 2  # Every hook starts with two arguments, such as `outputs` and `batch`.


def parameters_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    """A hook's parameters after the first two."""
    return list(inspect.signature(function).parameters.values())[_POSITIONAL:]


def declared_options(
    function: Callable[..., object], supplied: Collection[str] = ()
) -> dict[str, Option] | None:
    """The parameters that a config can set, leaving out `supplied`. None if the function takes any option."""
    parameters = parameters_of(function)
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {
        each.name: Option(None if each.default is each.empty else each.default, each.annotation)
        for each in parameters
        if each.name not in supplied
    }


def _map_values(function: Callable[..., object], *options: Mapping[str, Any]) -> dict[str, Any]:
    """`function` of each option, and of each entry of those that are dicts. A tuple is one value."""
    mapped = {}
    for name, first in options[0].items():
        values = [each[name] for each in options]
        mapped[name] = _map_values(function, *values) if isinstance(first, dict) else function(*values)
    return mapped


def _if_traceable(value: object) -> object:
    is_array = isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf"
    return value if is_array or isinstance(value, float | np.floating) else None


@dataclasses.dataclass(frozen=True)
class Hook:
    key: str  # Such as "loss.cls".
    function: Callable[..., Any]
    options: Mapping[str, object]
    static: tuple[str, ...]  # The options that stay plain Python values under jit.
    per_example: bool  # If not, it must see the whole batch.

    @property
    def name(self) -> str:
        return self.key.partition(".")[2]

    def check(self, arguments: str, own_keys: Iterable[str], supplied: Collection[str] = ()) -> None:
        """Refuses options and a signature that do not fit. `own_keys` are the entry's keys that are no options."""
        if (known := declared_options(self.function)) is not None:
            annotations = {name: option.annotation for name, option in known.items()}
            check_options(f"{self.key}.", self.options, annotations | dict.fromkeys(own_keys))
            if unknown := sorted(set(self.static) - known.keys()):
                raise UserError(
                    f"{self.key}.static names {unknown[0]!r}, which is no option. {suggest(unknown[0], known)}"
                )
        try:
            given = dict.fromkeys([*supplied, *self.options])
            inspect.signature(self.function).bind(*[None] * _POSITIONAL, **given)
        except TypeError as error:
            raise self.mistake(
                f"is called as {name_of(self.function)}({arguments}, **options), which fails: {error}."
            ) from error

    def mistake(self, cause: str) -> UserError:
        """An error that names the line which defines the function, if that is the user's."""
        return UserError(f"{place_of(self.function)}{self.key} {cause}")

    def split_traced(self) -> tuple[Self, TracedOptions]:
        """The hook without the floats and arrays of its options, and those values."""
        defaults = {each.name: each.default for each in parameters_of(self.function)}
        # A float that is written as 1 must share its compilation with one that is written as 0.5.
        options = {
            name: float(value) if type(value) is int and isinstance(defaults.get(name), float) else value
            for name, value in self.options.items()
            if name not in self.static and not self._reads_options()
        }
        traced = _map_values(_if_traceable, options)
        fixed = _map_values(lambda value, taken: value if taken is None else None, options, traced)
        return dataclasses.replace(self, options={**self.options, **fixed}), traced

    def with_traced(self, traced: TracedOptions) -> Self:
        """Undoes `split_traced`."""
        options = _map_values(lambda taken, value: value if taken is None else taken, traced, self.options)
        return dataclasses.replace(self, options={**self.options, **options})

    @contextlib.contextmanager
    def running(self, known_keys: str = "") -> Iterator[None]:
        """Wraps a call of the function. A user's mistake gets their line, and `known_keys` explains a KeyError."""
        with blaming(
            self.key, self.function, lambda error: known_keys if isinstance(error, KeyError) else ""
        ):
            try:
                yield
            except (TypeError, ValueError, IndexError) as error:
                # Python, NumPy and JAX each have errors of their own for a value that is only traced.
                # If the cause is another, the call with plain values fails too, and reports it.
                leaves = jax.tree.leaves(dict(self.options))
                if self._reads_options() or not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                    raise
                _READ_THEIR_OPTIONS.append(self.function)
                log.info(
                    f"{self.key} fails on traced options, so it gets plain ones and compiles for each value."
                )
                raise NeedsPlainOptions(self.key) from error

    def _reads_options(self) -> bool:
        return any(self.function is function for function in _READ_THEIR_OPTIONS)


class NeedsPlainOptions(UserError):
    """A hook read the value of a traced option. `with_readable_options` then tries again."""


def with_readable_options(trace: Callable[[], T]) -> T:
    """Calls `trace`, which binds and traces hooks. If one reads an option's value in Python, it starts again.

    From then on that function's options are fixed in the compiled step, which compiles for each value.
    """
    while True:
        with contextlib.suppress(NeedsPlainOptions):
            return trace()

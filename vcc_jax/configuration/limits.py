"""What a value may be. A limit stands in the annotation of its key, model field or loss option:

dropout: BelowOne = 0.5
neighbours: Annotated[int, whole(1, 256)] = 9
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, NamedTuple, TypeGuard

from vcc_jax.errors import UserError, suggest

MAX_IMAGE_SIDE = 4096


@dataclasses.dataclass(frozen=True)
class Limit:
    expected: str  # Completes "KEY must be ...".
    accepts: Callable[[object], bool]
    convert: Callable[..., object] = lambda value: value  # Gives an accepted value its one form.

    def or_none(self) -> "Limit":
        return Limit(
            f"{self.expected}, or None",
            lambda value: value is None or self.accepts(value),
            lambda value: None if value is None else self.convert(value),
        )


class Option(NamedTuple):
    """A key that code declares for itself: a model's or an input's field, or a loss term's parameter."""

    default: object = None  # Also None if it has no default.
    annotation: object = None


def options_of_class(kind: type, without: Collection[str]) -> dict[str, Option]:
    return {
        field.name: Option(None if field.default is dataclasses.MISSING else field.default, field.type)
        for field in dataclasses.fields(kind)
        if field.name not in without
    }


def checked(key: str, value: object, annotation: object) -> object:
    """The value in its one form, or a UserError if it breaks a limit in the annotation."""
    for limit in getattr(annotation, "__metadata__", ()):
        if isinstance(limit, Limit):
            if not limit.accepts(value):
                raise UserError(f"{key} must be {limit.expected}, not {value!r}.")
            value = limit.convert(value)
    return value


def unknown_key(key: str, known: Iterable[str], advice: str = "") -> UserError:
    """The error for an unknown key. Without `advice`, it offers the nearest of the `known` keys."""
    return UserError(f"Unknown key {key!r}. {advice or suggest(key, known)}")


def check_options(prefix: str, given: Mapping[str, object], annotations: Mapping[str, object]) -> None:
    """Refuses a value that has no annotation of its name, or that breaks a limit there."""
    for name, value in given.items():
        if name not in annotations:
            raise unknown_key(prefix + name, [prefix + known for known in annotations])
        checked(prefix + name, value, annotations[name])


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(expected: str, is_in_range: Callable[[float], bool]) -> Limit:
    return Limit(expected, lambda value: is_number(value) and is_in_range(value))


def whole(low: int, high: int = 2**31 - 1) -> Limit:
    expected = f"a whole number from {low} to {high:,}"
    return number(expected, lambda value: isinstance(value, int) and low <= value <= high)


def one_of(*names: str) -> Limit:
    return Limit(f"one of {', '.join(names)}", lambda value: value in names)


def name_or_function(purpose: str) -> Limit:
    return Limit(f"a name, or a function {purpose}", lambda value: isinstance(value, str) or callable(value))


def _is_size(value: object) -> bool:
    sides = value if isinstance(value, tuple) else (value, value)
    return len(sides) == 2 and all(map(SIDE.accepts, sides))


def _to_size(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)


def _are_counts(value: object) -> bool:
    return isinstance(value, tuple) and len(value) > 0 and all(map(whole(1).accepts, value))


def _are_names(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(name, str) for name in value)


def to_labels(value: object) -> tuple[str, ...]:
    """The labels in a list, or in text with commas between them, as a shell leaves them without quotes."""
    if value is None:
        return ()
    if isinstance(value, list | tuple | set):
        return tuple(map(str, value))
    return tuple(label.strip() for label in str(value).strip("[]").split(","))


SIDE = whole(8, MAX_IMAGE_SIDE)
POSITIVE = number("a number above 0", lambda value: value > 0)
BELOW_ONE = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
FLAG = Limit("true or false", lambda value: value in (True, False), bool)
TEXT = Limit("text", lambda value: True, str)
_SIZE = Limit(f"a side or (height, width), in pixels from 8 up to {MAX_IMAGE_SIDE}", _is_size, _to_size)

Flag = Annotated[bool, FLAG]
OptionalText = Annotated[str | None, TEXT.or_none()]
Count = Annotated[int, whole(1)]
OptionalCount = Annotated[int | None, whole(1).or_none()]
Counts = Annotated[tuple[int, ...], Limit("whole numbers above 0, one for each layer", _are_counts)]
Width = Annotated[int, whole(1, 65536)]
Side = Annotated[int, SIDE]
Size = Annotated[tuple[int, int], _SIZE]
Number = Annotated[float, Limit("a number", is_number)]
Positive = Annotated[float, POSITIVE]
NotNegative = Annotated[float, number("a number, 0 or more", lambda value: value >= 0)]
Share = Annotated[float, number("a number from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, BELOW_ONE]
Names = Annotated[tuple[str, ...], Limit("a list of names", _are_names)]
Labels = Annotated[tuple[str, ...], Limit("a list of labels", lambda value: True, to_labels)]

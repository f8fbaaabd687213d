"""`config.data`, checked and with its types settled."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vcc_jax.configuration.defaults import data_defaults
from vcc_jax.errors import UserError, choose

MAX_SIDE = 8192
MAX_FOLDS = 1000


@dataclass(frozen=True)
class Settings:
    image_size: tuple[int, int]
    resize: str
    bit_depth: int | None
    label_column: str
    classes: tuple[str, ...]
    merge_classes: dict[str, tuple[str, ...]]
    drop_classes: tuple[str, ...]
    positive_class: str | None
    split_seed: int
    validation_share: float
    test_share: float
    folds: int | None
    fold: int | None
    extra_cases: bool
    gaze_units: str
    gaze_sigma: float
    gaze_cutoff: float
    readers: tuple[str, ...]


def settle(settings: Any = None) -> Settings:
    """From a ConfigDict or a dict; keys that it lacks take their defaults."""
    if isinstance(settings, Settings):
        return settings
    given = data_defaults().to_dict()
    for key, value in settings.items() if settings is not None else ():
        choose(given, key, "data key")
        given[key] = value

    def checked(key: str, is_right: Callable[[Any], bool], expected: str) -> Any:
        if not is_right(given[key]):
            raise UserError(f"data.{key} is {given[key]!r}; it must be {expected}.")
        return given[key]

    def one_of(key: str, *options: Any) -> Any:
        return checked(key, lambda value: value in options, " or ".join(map(str, options)))

    def share(key: str) -> float:
        return checked(key, lambda value: _is_number(value) and 0 <= value < 1, "at least 0 and below 1")

    size = checked("image_size", _is_size, f"a whole number from 1 to {MAX_SIDE}, or (height, width)")
    merges = checked(
        "merge_classes", lambda value: not value or hasattr(value, "items"), 'like {"ill": [1, 2]}'
    )
    folds = checked(
        "folds",
        lambda value: value is None or _is_whole(value, 2, MAX_FOLDS),
        f"a whole number from 2 to {MAX_FOLDS}, or None",
    )
    fold = checked(
        "fold",
        lambda value: _is_whole(value, 0, folds - 1) if folds else value is None,
        f"a whole number from 0 to {folds - 1}" if folds else "None unless data.folds is set",
    )
    return Settings(
        image_size=(size, size) if isinstance(size, int) else (size[0], size[1]),
        resize=one_of("resize", "pad", "stretch"),
        bit_depth=one_of("bit_depth", None, *range(8, 17)),
        label_column=str(given["label_column"]),
        classes=_names(given["classes"]),
        merge_classes={str(name): _names(labels) for name, labels in (merges or {}).items()},
        drop_classes=_names(given["drop_classes"]),
        positive_class=None if given["positive_class"] is None else str(given["positive_class"]),
        split_seed=checked("split_seed", lambda value: isinstance(value, int), "a whole number"),
        validation_share=share("validation_share"),
        test_share=share("test_share"),
        folds=folds,
        fold=fold,
        extra_cases=one_of("extra_cases", False, True),
        gaze_units=one_of("gaze_units", "auto", "fractions", "pixels"),
        gaze_sigma=checked(
            "gaze_sigma",
            lambda value: _is_number(value) and 0 < value <= 1,
            "a fraction of the longer side, such as 0.0244 for 25 pixels of 1,024",
        ),
        gaze_cutoff=checked(
            "gaze_cutoff", lambda value: _is_number(value) and 0 < value <= 100, "in (0, 100]"
        ),
        readers=_names(given["readers"]),
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_whole(value: Any, low: int, high: int) -> bool:
    return isinstance(value, int) and low <= value <= high


def _is_size(value: Any) -> bool:
    sides = value if isinstance(value, list | tuple) else (value, value)
    return len(sides) == 2 and all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides)


def _names(value: Any) -> tuple[str, ...]:
    """A list, one name, or names with commas between them, as a shell leaves them without quotes."""
    if value is None:
        return ()
    if isinstance(value, list | tuple | set):
        return tuple(map(str, value))
    return tuple(name.strip() for name in str(value).strip("[]").split(","))

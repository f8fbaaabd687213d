"""What a config file is written with: the base config, its entries, and the removal of those set to None."""

from collections.abc import Callable, Iterable

from ml_collections import ConfigDict

from vcc_jax.configuration.groups import keys_of, with_defaults
from vcc_jax.configuration.keys import Nested
from vcc_jax.configuration.schema import AugmentConfig, Config, TermConfig


def base_config() -> ConfigDict:
    """The protocol of the chest X-ray methods, without a model."""
    defaults = with_defaults(Config, {})
    del defaults["name"], defaults["file"]  # Loading a config sets these.
    return ConfigDict(defaults | {"loss": {"cls": term("cross_entropy")}}, type_safe=False)


def term(
    function: str | Callable[..., object], weight: float = TermConfig.weight, **options: object
) -> dict[str, object]:
    """An entry of `config.loss`: a shipped term's name or your own function, and its keyword options.

    A term sees the whole batch. `per_example=True` promises that its rows do not interact, which lets each
    device compute it on its own rows. If the function has a parameter called `model`, `keys` or `params`, it
    is given that too. Floats and arrays among the options are traced, but for those that `static` names.
    """
    return {"function": function, "weight": weight, "schedule": TermConfig.schedule, **options}


def augmentation(function: str | Callable[..., object], **options: object) -> dict[str, object]:
    """An entry of `config.augment`: `function(batch, keys, **options)` returns the changed batch.

    It sees the whole batch, with normalised images; `normalised=False` gives it pixels from 0 to 1 instead.
    `per_example` and `static` are as for a term.
    """
    return {"function": function, **options}


def metric(
    function: Callable[..., float], higher_is_better: bool = True, **options: object
) -> dict[str, object]:
    """An entry of `config.metrics`: `function(labels, probabilities, **options)` gives a number, in NumPy."""
    return {"function": function, "higher_is_better": higher_is_better, **options}


def stage(
    share: float, terms: str | Iterable[str], freeze: str | Iterable[str] = (), **model: object
) -> dict[str, object]:
    """An entry of `config.stages`: its share of the steps, its terms, frozen parts and model fields."""
    return {"share": share, "terms": _names(terms), "freeze": _names(freeze), "model": model}


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def unstage(config: Nested, is_gone: Callable[[str], bool]) -> None:
    """Takes the terms that are gone out of the stages, in place."""
    for entry in config.get("stages", {}).values():
        if isinstance(entry, dict) and isinstance(terms := entry.get("terms"), list | tuple):
            entry["terms"] = type(terms)(name for name in terms if not is_gone(name))


def drop_removed(config: Nested) -> None:
    """Takes out the terms, metrics, stages and augmentations that were set to None, in place."""
    removed = [name for name, entry in (config["loss"] or {}).items() if entry is None]
    for group in config.keys() & {"loss", "metrics", "stages"}:
        config[group] = {name: entry for name, entry in (config[group] or {}).items() if entry is not None}
    basic = keys_of(AugmentConfig)
    config["augment"] = {
        name: entry for name, entry in (config["augment"] or {}).items() if entry is not None or name in basic
    }
    unstage(config, lambda name: name in removed)

"""Takes the terms, metrics, augmentations and stages that were set to None out of a config."""

from collections.abc import Callable

from vcc_jax.configuration.groups import keys_of
from vcc_jax.configuration.keys import Nested
from vcc_jax.configuration.schema import AugmentConfig


def _unstage(config: Nested, is_gone: Callable[[str], bool]) -> None:
    for entry in config.get("stages", {}).values():
        if isinstance(entry, dict) and isinstance(terms := entry.get("terms"), list | tuple):
            entry["terms"] = type(terms)(name for name in terms if not is_gone(name))


def unstage_absent_terms(config: Nested) -> None:
    """In a config of format 1, stages still name the terms that were removed. This takes them out, in place."""
    _unstage(config, lambda name: name not in config["loss"])


def drop_removed(config: Nested) -> None:
    removed = [name for name, entry in (config["loss"] or {}).items() if entry is None]
    for group in config.keys() & {"loss", "metrics", "stages"}:
        config[group] = {name: entry for name, entry in (config[group] or {}).items() if entry is not None}
    basic = keys_of(AugmentConfig)
    config["augment"] = {
        name: entry for name, entry in (config["augment"] or {}).items() if entry is not None or name in basic
    }
    _unstage(config, lambda name: name in removed)

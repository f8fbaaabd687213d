"""The keys that the schema leaves open: the options of a function, and the fields of the model and the input.

The imports are inside the functions because they load JAX, which most configs can be read without.
"""

import pkgutil

from vcc_jax.configuration.keys import Nested
from vcc_jax.configuration.limits import Option, options_of_class

_HOOK_SWITCHES = {"per_example": Option(False, bool), "static": Option(())}


def _with_switches(
    options: dict[str, Option] | None, switches: dict[str, Option]
) -> dict[str, Option] | None:
    if options is None:
        return None
    # An option whose default is text may also take None or a number.
    return switches | {
        name: option._replace(default=None) if isinstance(option.default, str) else option
        for name, option in options.items()
    }


def open_keys(config: Nested, path: list[str]) -> dict[str, Option] | None:
    """The keys that the group at `path` takes besides the schema's. None if it takes any key."""
    match path:
        case ["loss", name]:
            from vcc_jax.losses.registry import options_of

            return _with_switches(options_of(config["loss"][name]["function"]), _HOOK_SWITCHES)
        case ["augment", name]:
            from vcc_jax.batches.augmentations import resolve_augmentation
            from vcc_jax.batches.hooks import declared_options

            options = declared_options(resolve_augmentation(config["augment"][name]["function"]))
            return _with_switches(options, _HOOK_SWITCHES | {"normalised": Option(True, bool)})
        case ["metrics", name] if callable(config["metrics"][name]["function"]):
            from vcc_jax.batches.hooks import declared_options

            return _with_switches(declared_options(config["metrics"][name]["function"]), {})
        case ["model"] | ["stages", _, "model"]:
            from vcc_jax.models.registry import fields_of

            return fields_of(config["model"]["network"])
        case ["input"]:
            from vcc_jax.batches.inputs import KINDS

            if kind := KINDS.get(config["input"]["kind"]):
                return options_of_class(pkgutil.resolve_name(kind), without=("canvas",))
    return {}


def where_it_belongs(path: list[str], option: str) -> str:
    """For an option that a term does not take, a sentence that names the shipped terms which do."""
    if len(path) != 2 or path[0] != "loss":
        return ""
    from vcc_jax.losses.registry import TERMS, options_of

    terms = [name for name in TERMS if option in (options_of(name) or ())]
    if not terms:
        return ""
    return f"It is an option of {', '.join(terms)}: add loss.{path[1]}.function={terms[0]}."

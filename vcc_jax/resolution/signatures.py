"""The keys that the schema leaves open: a term's options, and the fields of the model and the input.

The imports are inside the functions because they load JAX, which most configs can be read without.
"""

import pkgutil

from vcc_jax.configuration.keys import Nested
from vcc_jax.configuration.limits import Option, options_of_class


def open_keys(config: Nested, path: list[str]) -> dict[str, Option] | None:
    """The keys that the group at `path` takes besides the schema's. None if it takes any key."""
    match path:
        case ["loss", name]:
            from vcc_jax.losses.registry import options_of

            options = options_of(config["loss"][name]["function"])
            if options is None:
                return None
            # An option whose default is text may also take None or a number.
            for option_name, option in options.items():
                if isinstance(option.default, str):
                    options[option_name] = option._replace(default=None)
            return options | {"per_example": Option(False, bool)}
        case ["model"] | ["stages", _, "model"]:
            from vcc_jax.models.registry import fields_of

            return fields_of(config["model"]["network"])
        case ["input"]:
            from vcc_jax.batches.inputs import KINDS

            if kind := KINDS.get(config["input"]["kind"]):
                return options_of_class(pkgutil.resolve_name(kind), without=("augmentation", "canvas"))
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

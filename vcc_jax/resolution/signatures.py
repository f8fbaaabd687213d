"""The keys that a config may leave out: a term's options, and the fields of its model and its input."""

import dataclasses
import pkgutil
from typing import Any


def optional_keys(config: dict[str, Any], path: list[str]) -> dict[str, Any] | None:
    """The keys that the group at `path` can take, with their defaults. None if it takes any key."""
    # Imported here, because they import JAX, which most configs can be read without.
    from vcc_jax.batches.inputs import KINDS
    from vcc_jax.losses.registry import options_of
    from vcc_jax.models.registry import fields_of

    match path:
        case ["loss", name]:
            options = options_of(config["loss"][name]["function"])
            if options is None:
                return None
            # An option whose default is text may also take None or a number.
            words = [option for option, default in options.items() if isinstance(default, str)]
            return options | dict.fromkeys(words) | {"per_example": False}
        case ["model"] | ["stages", _, "model"]:
            return fields_of(config["model"]["network"])
        case ["input"] if config["input"]["kind"] in KINDS:
            fields = dataclasses.fields(pkgutil.resolve_name(KINDS[config["input"]["kind"]]))
            return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    return {}


def where_it_belongs(path: list[str], option: str) -> str:
    """For an option that a term does not take, a sentence that names the shipped terms which do."""
    from vcc_jax.losses.registry import shipped_terms_taking

    if len(path) != 2 or path[0] != "loss" or not (terms := shipped_terms_taking(option)):
        return ""
    return f"It is an option of {', '.join(terms)}: add loss.{path[1]}.function={terms[0]}."

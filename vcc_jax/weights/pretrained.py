"""Published weights for the parts of a model that `Model.pretrained_parts` names."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vcc_jax.errors import UserError, choose
from vcc_jax.files import sha256_of
from vcc_jax.models.base import Model
from vcc_jax.weights import timm_names, vig_names
from vcc_jax.weights.sources import local_file
from vcc_jax.weights.tensors import read_tensors
from vcc_jax.weights.transfer import Naming, fill


class Family(NamedTuple):
    naming: Callable[[str], Naming]  # Given the variant.
    imagenet: Mapping[str, str]  # Each variant's default source.
    # If given, a file's tensors must be used unless they match it: else a deeper network's would fit too.
    spare: re.Pattern[str] | None = None


FAMILIES = {
    "vig": Family(vig_names.encoder_naming, vig_names.IMAGENET_URLS),
    "vig_head": Family(vig_names.head_naming, vig_names.IMAGENET_URLS),
    "timm": Family(timm_names.naming, timm_names.IMAGENET_NAMES, timm_names.SPARE),
}


class Part(NamedTuple):
    target: str
    naming: Naming
    source: str
    file: Path
    spare: re.Pattern[str] | None = None


def fetch_pretrained(model: Model, source: str) -> list[Part]:
    """Downloads what is not here yet. `source` is "imagenet", a file, a URL or a timm name."""
    if not (targets := model.pretrained_parts()):
        raise UserError(f"{type(model).__name__} has no part for pretrained={source}. Pass pretrained=none.")
    parts = []
    for target, kind in targets.items():
        name, _, variant = kind.lower().partition("/")
        family = choose(FAMILIES, name, "family of weights")
        found = family.imagenet.get(variant) if source == "imagenet" else source
        if found is None:
            raise UserError(
                f"No ImageNet weights are known for {kind}. Pass pretrained=FILE or pretrained=none."
            )
        parts.append(Part(target, family.naming(variant), found, local_file(found), family.spare))
    return parts


def load_pretrained(
    variables: dict[str, Any], parts: list[Part]
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The variables with the parts filled, and a record of what went where."""
    read, digest = functools.cache(read_tensors), functools.cache(sha256_of)
    for part in parts:
        variables = fill(variables, part.target, part.naming, read(part.file), part.source, part.spare)
    record = [{"target": part.target, "source": part.source, "sha256": digest(part.file)} for part in parts]
    return variables, record

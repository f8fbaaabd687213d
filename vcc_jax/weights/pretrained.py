"""Published weights for the parts of a model that `Model.pretrained_parts` names."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vcc_jax.errors import UserError, choose
from vcc_jax.files import sha256_of
from vcc_jax.layers.backbone import Backbone, Normalisation
from vcc_jax.models.backbones.vig import ViGBackbone
from vcc_jax.models.base import Model
from vcc_jax.weights import timm_names, vig_names
from vcc_jax.weights.preprocessing import (
    check_architecture,
    require_normalisation,
    stated_normalisation,
    warn_of_other_normalisation,
)
from vcc_jax.weights.sources import local_file
from vcc_jax.weights.tensors import read_tensors
from vcc_jax.weights.transfer import Naming, fill

# The parts of a ViG, whose layers are not named as in its authors' files. Each naming takes the ViG's size.
_VIG_NAMINGS: dict[str, Callable[[str], Naming]] = {
    "vig": vig_names.encoder_naming,
    "vig_head": vig_names.head_naming,
}


class Part(NamedTuple):
    target: str
    kind: Backbone | Naming
    source: str
    file: Path


def _with_default_source(kind: Backbone | str) -> tuple[Backbone | Naming, str | None]:
    if isinstance(kind, ViGBackbone):
        kind = f"vig/{kind.size}"
    if isinstance(kind, Backbone):
        return kind, kind.default_weights()
    family, _, size = kind.lower().partition("/")
    return choose(_VIG_NAMINGS, family, "family of weights")(size), vig_names.IMAGENET_URLS.get(size)


def fetch_pretrained(model: Model, source: str) -> list[Part]:
    """Downloads what is not here yet. `source` is "imagenet", a file, a folder, a URL or a hub name."""
    if not (targets := model.pretrained_parts()):
        raise UserError(f"{type(model).__name__} has no part for pretrained={source}. Pass pretrained=none.")
    parts = []
    for target, declared in targets.items():
        kind, default = _with_default_source(declared)
        found = default if source == "imagenet" else source
        if found is None:
            raise UserError(
                f"No ImageNet weights are known for this model's {target}. "
                "Pass pretrained=FILE or pretrained=none."
            )
        parts.append(Part(target, kind, str(found), local_file(str(found))))
    return parts


def check_pretrained(parts: list[Part], normalisation: Normalisation) -> None:
    """Compares the run with what its weights were trained with, once for each file."""
    for _, kind, source, file in {part.file: part for part in parts}.values():
        if isinstance(kind, Backbone):
            check_architecture(file, source)
            require_normalisation(source, stated_normalisation(file) or kind.normalisation(), normalisation)
        else:
            warn_of_other_normalisation("The published ViG", vig_names.NORMALISATION, normalisation)


def load_pretrained(
    variables: dict[str, Any], parts: list[Part]
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The variables with the parts filled, and a record of what went where."""
    read, digest = functools.cache(read_tensors), functools.cache(sha256_of)
    for target, kind, source, file in parts:
        if isinstance(kind, Backbone):
            tensors = kind.renamed(dict(read(file)))
            # Every tensor but the spare ones must be used: else a deeper network's file would fit too.
            variables = fill(variables, target, timm_names.naming(tensors), tensors, source, timm_names.SPARE)
        else:
            variables = fill(variables, target, kind, read(file), source)
    record = [{"target": part.target, "source": part.source, "sha256": digest(part.file)} for part in parts]
    return variables, record

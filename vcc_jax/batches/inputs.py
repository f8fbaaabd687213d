"""Kinds of input: how a record becomes an example on the host, and examples a batch on the device."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt16
from ml_collections import ConfigDict

from vcc_jax.batches.augment import Augmentation
from vcc_jax.errors import UserError, choose, suggest

Arrays = dict[str, Any]

KINDS = {"image": "vcc_jax.batches.inputs:ImageInput", "bag": "vcc_jax.batches.bags:BagInput"}


@dataclasses.dataclass(frozen=True)
class Input:
    """The keys of `config.input` are its fields. One called `canvas` is set to the canvas's height and width."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...]
    augmentation: Augmentation

    # If it needs gaze: the last of the choices that a user without gaze is offered.
    gaze_advice: ClassVar[str] = ""

    def needs_gaze(self) -> bool:
        return False

    def example(self, record: Mapping[str, np.ndarray], rng: np.random.Generator | None) -> Arrays:
        """Arrays of fixed shape, but for "fixations". `rng` is given only in training."""
        raise NotImplementedError

    def fields(self, examples: Arrays, keys: PRNGKeyArray | None, dtype: jnp.dtype) -> Arrays:
        """The `Batch` fields of stacked examples, under jit. `keys` are given only in training."""
        raise NotImplementedError

    @staticmethod
    def to_unit(pixels: UInt16[Array, "*shape"], dtype: jnp.dtype) -> Float[Array, "*shape"]:
        return pixels.astype(dtype) / np.iinfo(pixels.dtype).max

    def normalise(self, image: Float[Array, "*b 3"]) -> Float[Array, "*b 3"]:
        return (image - jnp.array(self.mean, image.dtype)) / jnp.array(self.std, image.dtype)


@dataclasses.dataclass(frozen=True)
class ImageInput(Input):
    """The whole canvas, with its gaze map and fixations."""

    def example(self, record: Mapping[str, np.ndarray], rng: np.random.Generator | None) -> Arrays:
        return {name: record[name] for name in ("image", "gaze", "inside", "fixations", "has_gaze")}

    def fields(self, examples: Arrays, keys: PRNGKeyArray | None, dtype: jnp.dtype) -> Arrays:
        image, inside = self.to_unit(examples["image"], dtype), examples["inside"]
        gaze, fixations = examples["gaze"].astype(dtype), examples["fixations"].astype(dtype)
        if keys is not None and self.augmentation.probability:
            image, gaze, inside, fixations = jax.vmap(self.augmentation)(keys, image, gaze, inside, fixations)
        return {"image": self.normalise(image), "gaze": gaze, "inside": inside, "fixations": fixations}


def build_input(config: ConfigDict) -> Input:
    settings = config.input.to_dict()
    kind = pkgutil.resolve_name(choose(KINDS, settings.pop("kind"), "input.kind"))
    known = {field.name for field in dataclasses.fields(kind)} - {"augmentation"}
    for key in settings.keys() - known:
        raise UserError(f"Unknown key input.{key}. {suggest(key, known)}")
    if "canvas" in known:
        settings["canvas"] = tuple(np.broadcast_to(config.data.image_size, 2).tolist())
    return kind(augmentation=Augmentation(**config.augment), **settings)

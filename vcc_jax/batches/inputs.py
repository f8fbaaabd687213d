"""Kinds of input: how a record becomes an example on the host, and examples a batch on the device."""

import dataclasses
import pkgutil
from typing import ClassVar, TypedDict

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt16

from vcc_jax.batches.examples import DeviceExamples, Example, unlabelled
from vcc_jax.configuration.limits import check_options
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import choose
from vcc_jax.records.record import Record

KINDS = {"image": "vcc_jax.batches.inputs:ImageInput", "bag": "vcc_jax.batches.bags:BagInput"}


class InputFields(TypedDict, total=False):
    """The fields of `Batch` that depend on the kind of input."""

    image: Float[Array, "b *patches h w 3"]
    gaze: Float[Array, "b h w"]
    inside: Bool[Array, "b h w"]
    fixations: Float[Array, "b f 3"]
    mask: Bool[Array, "b *patches h w"]
    patch_valid: Bool[Array, "b patches"]
    windows: Int[Array, "b patches 3"]
    surround: Float[Array, "b patches h w 3"]
    full_bags: bool


@dataclasses.dataclass(frozen=True)
class Input:
    """The keys of `config.input` are its fields. One called `canvas` is set to the canvas's height and width."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...]

    # If it needs gaze: the last of the choices that a user without gaze is offered.
    gaze_advice: ClassVar[str] = ""

    def needs_gaze(self) -> bool:
        return False

    def example(self, record: Record, rng: np.random.Generator | None) -> Example:
        """Arrays of fixed shape, but for "fixations". `rng` is given only in training."""
        raise NotImplementedError

    def unlabelled_example(self, record: Record) -> Example:
        """For an image that has no row in labels.csv."""
        return self.example(record, None) | unlabelled(self.columns)

    def fields(self, examples: DeviceExamples, dtype: jnp.dtype) -> InputFields:
        """The `Batch` fields of stacked examples, under jit. Pixels run from 0 to 1."""
        raise NotImplementedError

    @staticmethod
    def to_unit(pixels: UInt16[Array, "*shape"], dtype: jnp.dtype) -> Float[Array, "*shape"]:
        return pixels.astype(dtype) / np.iinfo(pixels.dtype).max

    def normalise(self, image: Float[Array, "*b 3"]) -> Float[Array, "*b 3"]:
        return (image - jnp.array(self.mean, image.dtype)) / jnp.array(self.std, image.dtype)


@dataclasses.dataclass(frozen=True)
class ImageInput(Input):
    """The whole canvas, with its gaze map, fixations and mask."""

    def example(self, record: Record, rng: np.random.Generator | None) -> Example:
        return {
            "image": record["image"],
            "gaze": record["gaze"],
            "inside": record["inside"],
            "fixations": record["fixations"],
            "has_gaze": record["has_gaze"],
            "mask": record["mask"],
            "has_mask": record["has_mask"],
        }

    def fields(self, examples: DeviceExamples, dtype: jnp.dtype) -> InputFields:
        return {
            "image": self.to_unit(examples["image"], dtype),
            "gaze": examples["gaze"].astype(dtype),
            "inside": examples["inside"],
            "fixations": examples["fixations"].astype(dtype),
            "mask": examples["mask"],
        }


def build_input(config: Config) -> Input:
    given = config.input
    kind = pkgutil.resolve_name(choose(KINDS, given.kind, "input.kind"))
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    check_options("input.", given.options, types)
    options = dict(given.options)
    if "canvas" in types:
        options["canvas"] = config.data.image_size
    return kind(mean=given.mean, std=given.std, columns=given.columns, **options)

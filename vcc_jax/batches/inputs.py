"""Kinds of input: how a record becomes an example on the host, and examples a batch on the device."""

import dataclasses
import pkgutil
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt16

from vcc_jax.batches.batch import DatasetStats
from vcc_jax.batches.examples import DeviceExamples, Example, unlabelled
from vcc_jax.configuration.limits import check_options
from vcc_jax.configuration.schema import Config, DataConfig
from vcc_jax.errors import choose
from vcc_jax.gaze.heatmaps import Gaze
from vcc_jax.imaging.decoded import DecodedImage
from vcc_jax.imaging.reading import as_decoded
from vcc_jax.records.canvas import Frame, Record, make_record
from vcc_jax.records.columns import Categories, column_values
from vcc_jax.records.dataset import Dataset

KINDS = {"image": "vcc_jax.batches.inputs:ImageInput", "bag": "vcc_jax.batches.bags:BagInput"}


InputFields: TypeAlias = dict[str, Any]  # The fields of `Batch` that depend on the kind of input.


@dataclasses.dataclass(frozen=True)
class Input:
    """A kind of input. Its fields are the keys of `config.input`, and `canvas`, if it has that, is the image size."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...]

    # If it needs gaze: the last of the choices that a user without gaze is offered.
    gaze_advice: ClassVar[str] = ""

    @property
    def shuffled_patches(self) -> int:
        """The number of patches that training shuffles in each example, or 0."""
        return 0

    def needs_gaze(self) -> bool:
        return False

    def example(self, record: Record) -> Example:
        """The record's arrays that the model takes. All but those of fixations have a fixed shape."""
        raise NotImplementedError

    def unlabelled_example(self, record: Record) -> Example:
        """The example of an image that has no row in labels.csv."""
        return self.example(record) | unlabelled(self.columns)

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

    def example(self, record: Record) -> Example:
        return cast(Example, dict(record))

    def fields(self, examples: DeviceExamples, dtype: jnp.dtype) -> InputFields:
        return {
            "image": self.to_unit(examples["image"], dtype),
            "gaze": examples["gaze"].astype(dtype),
            "inside": examples["inside"],
            "fixations": examples["fixations"].astype(dtype),
            "fixation_start": examples["fixation_start"].astype(dtype),
            "fixation_reader": examples["fixation_reader"],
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


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedImage:
    """An image as the model takes it, with the steps that led there."""

    example: Example
    frame: Frame
    decoded: DecodedImage
    record: Record


def load_image(
    image: Path | np.ndarray, kind: Input, data: DataConfig, gaze: Gaze | None = None
) -> LoadedImage:
    """The example that the same image and gaze would give in a data set, without a label."""
    decoded = as_decoded(image, data.bit_depth)
    record = make_record(decoded, data, gaze)
    return LoadedImage(kind.unlabelled_example(record), Frame.of(decoded.size, data), decoded, record)


class CaseExamples:
    """A data set's `Loader`: it reads a case's record, and adds its label, domain and columns."""

    def __init__(self, dataset: Dataset, kind: Input, categories: Categories) -> None:
        self.dataset, self.kind = dataset, kind
        self.domains = number_domains(dataset)
        self.columns = {name: column_values(dataset, name, categories) for name in kind.columns}
        # The most fixations of any case.
        self.longest = max((len(case.fixations) for case in dataset.cases if case.fixations), default=1)

    def __call__(self, index: int) -> Example:
        return self.kind.example(self.dataset[index]) | {
            "label": self.dataset.task.encode(self.dataset.cases[index].label),
            "domain": self.domains[index],
            "columns": {name: values[index] for name, values in self.columns.items()},
        }


def number_domains(dataset: Dataset) -> Int[np.ndarray, " cases"]:
    """Each training case's domain, from 0. Without a `domain`, a case is a domain of its own."""
    numbers: dict[str | int, int] = {}
    domains = np.zeros(len(dataset), np.int32)
    for index in dataset.indices("train"):
        domain = dataset.cases[index].domain or int(index)
        domains[index] = numbers.setdefault(domain, len(numbers))
    return domains


def summarise(dataset: Dataset) -> DatasetStats:
    """The statistics of the training split, from one pass over its gaze."""
    train = dataset.indices("train")
    labels = [dataset.cases[index].label for index in train]
    total, density = np.zeros((2, *dataset.frame(0).canvas))
    maps, fixation_counts = 0, []
    for index in train:
        if dataset.cases[index].has_gaze and (record := dataset[index])["has_gaze"]:
            maps += 1
            total += record["gaze"]
            density += record["gaze"] / record["gaze"].sum()
            if len(record["fixations"]):
                fixation_counts.append(len(record["fixations"]))
    return DatasetStats(
        class_counts=dataset.task.class_counts(labels),
        absent_counts=dataset.task.absent_counts(labels),
        mean_map=total / max(1, maps),
        mean_density=density / max(1, maps),
        fixation_count_mean=np.array(np.mean(fixation_counts or [0])),
        fixation_count_std=np.array(np.std(fixation_counts or [0])),
        negative=np.isin(range(len(dataset.classes)), dataset.background).astype(float),
    )

"""The two ways to an example: from a data set's case, and from an image that comes by itself."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.examples import Example
from vcc_jax.batches.inputs import Input
from vcc_jax.cases.labels import negative_classes
from vcc_jax.configuration.schema import DataConfig
from vcc_jax.gaze.heatmaps import Gaze
from vcc_jax.imaging.decoded import DecodedImage
from vcc_jax.imaging.reading import as_decoded
from vcc_jax.records.canvas import Frame, make_record
from vcc_jax.records.columns import Categories, cells, column_values, columns_fingerprint, find_categories  # noqa: F401  OLD
from vcc_jax.records.dataset import Dataset
from vcc_jax.records.record import Record


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """An image as the model takes it, with the steps that led there."""

    example: Example
    frame: Frame
    decoded: DecodedImage
    record: Record


def load_image(
    image: Path | np.ndarray, kind: Input, data: DataConfig, gaze: Gaze | None = None
) -> LoadedImage:
    """Gives the example that the same image and gaze would give in a data set, without a label."""
    decoded = as_decoded(image, data.bit_depth)
    record = make_record(decoded, data, gaze)
    return LoadedImage(kind.unlabelled_example(record), Frame.of(decoded.size, data), decoded, record)


class CaseExamples:
    """Reads a case's record, and adds its label, domain and columns."""

    def __init__(self, dataset: Dataset, kind: Input, categories: Categories) -> None:
        self.dataset, self.kind = dataset, kind
        self.domains = number_domains(dataset)
        self.columns = {name: column_values(dataset, name, categories) for name in kind.columns}
        # The most fixations of any case.
        self.longest = max((len(case.fixations) for case in dataset.cases if case.fixations), default=1)

    def __call__(self, index: int, rng: np.random.Generator | None = None) -> Example:
        return self.kind.example(self.dataset[index], rng) | {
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


def summarise(dataset: Dataset) -> Summary:
    """One pass over the training split's gaze."""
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
    return Summary(
        class_counts=dataset.task.class_counts(labels),
        absent_counts=dataset.task.absent_counts(labels),
        mean_map=total / max(1, maps),
        mean_density=density / max(1, maps),
        fixation_count_mean=np.array(np.mean(fixation_counts or [0])),
        fixation_count_std=np.array(np.std(fixation_counts or [0])),
        negative=np.array(negative_classes(dataset.classes, dataset.positive), float),
    )

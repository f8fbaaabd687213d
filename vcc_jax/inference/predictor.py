"""`load`: a trained run, ready to predict."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict
from tqdm import tqdm

from vcc_jax.batches.examples import blank_record, unlabelled
from vcc_jax.batches.inputs import Arrays
from vcc_jax.cases.gaze_join import read_gaze
from vcc_jax.configuration.data_settings import Settings
from vcc_jax.errors import UserError
from vcc_jax.files import local_path
from vcc_jax.imaging.reading import list_images
from vcc_jax.inference.stored_config import stored_config
from vcc_jax.models.base import Model
from vcc_jax.records.appearance import Statistics, find_oddities
from vcc_jax.records.bit_depth import with_bit_depth
from vcc_jax.records.canvas import Frame, Gaze, Record, as_picture, make_record
from vcc_jax.runs.run import Run
from vcc_jax.runtime.checkpoints import Slot
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.forward import Forward
from vcc_jax.runtime.method import Method
from vcc_jax.training.record import read_summary

log = logging.getLogger(__name__)

Image = str | Path | np.ndarray
GivenGaze = str | Path | Sequence[Gaze | None] | None


@dataclasses.dataclass(frozen=True)
class Prediction:
    image: str  # Its path, or its place among the arrays.
    label: str
    probabilities: dict[str, float]
    used_gaze: bool
    frame: Frame = dataclasses.field(repr=False)
    # "log_probabilities" and, on the canvas, any of "attention", "graph_attention", "heads", "patch_weights",
    # "windows" and "patch_valid".
    outputs: dict[str, Any] = dataclasses.field(repr=False)
    warnings: tuple[str, ...] = ()  # How the image differs from those that the model was trained on.

    @property
    def attention(self) -> Float[np.ndarray, "h w"] | None:
        """The generated attention over the image, at the image's size."""
        return self.frame.map_to_image(self.outputs["attention"]) if "attention" in self.outputs else None

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "image": self.image,
            "label": self.label,
            "probabilities": self.probabilities,
        }
        heads = self.outputs.get("heads", {})
        named = {
            name: dict(zip(self.probabilities, values.tolist(), strict=True))
            for name, values in heads.items()
        }
        result |= {"used_gaze": self.used_gaze, "warnings": list(self.warnings)}
        return result | ({"heads": named} if named else {})


@dataclasses.dataclass(frozen=True)
class Failure:
    """An image that has no prediction, such as a damaged file."""

    image: str
    error: str


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What is known of an image before the model has seen it."""

    name: str
    frame: Frame
    used_gaze: bool
    oddities: tuple[str, ...]


def expand_images(images: Image | Sequence[Image]) -> list[Path | np.ndarray]:
    """In the order given, with each folder replaced by the images in it."""
    found: list[Path | np.ndarray] = []
    is_one = isinstance(images, str | Path) or (isinstance(images, np.ndarray) and images.ndim < 4)
    given: Any = [images] if is_one else images
    for image in given:
        if isinstance(image, np.ndarray):
            found.append(image)
        elif not (path := local_path(str(image))).is_dir():
            found.append(path)
        elif inside := list_images(path):
            found += inside
        else:
            raise UserError(f"{path} holds no images.")
    return found


class Predictor:
    """Made by `load`."""

    def __init__(
        self, run: Run, config: ConfigDict, overrides: Mapping[str, Any], checkpoint: str, devices: int | None
    ) -> None:
        self.run, self.config, self.overrides, self.checkpoint = run, config, dict(overrides), checkpoint
        self.classes = run.record.classes
        self.devices = select_devices(devices)
        self.method = Method.from_config(config, len(self.classes), run.record.domains)
        self.summary = read_summary(run)
        slot = Slot(run.checkpoints / checkpoint)
        if slot.notes() is None:
            raise UserError(
                f"{run} has no {checkpoint} checkpoint. It is saved at each validation: train for longer."
            )
        saved = slot.read()
        self.notes = saved.notes
        with self.method.numerics():
            self.variables = self.devices.replicate(
                self.method.cast(saved.shaped_like(self.method.variable_shapes()))
            )
        self._forward: Callable[..., Forward] = functools.cache(
            lambda kind, method: kind(method, self.devices, self.summary)
        )

    @property
    def needs_gaze(self) -> bool:
        return self.method.needs_gaze()

    @property
    def uses_gaze(self) -> bool:
        """Whether a reader's gaze can change its predictions."""
        return self.needs_gaze or self.method.model.with_gaze() is not None

    def method_for(self, gaze: bool) -> Method:
        model = self.method.model.with_gaze() if gaze else None
        return self.method if model is None else dataclasses.replace(self.method, model=model)

    def outputs(
        self,
        load: Callable[[int], Arrays],
        count: int,
        gaze: bool,
        batch_size: int | None = None,
        longest: int | None = None,
        kind: type[Forward] = Forward,
    ) -> Iterator[dict[str, Any]]:
        """The outputs for examples 0 to count - 1."""
        size = min(count, batch_size or self.config.train.batch_size)
        outputs = self._forward(kind, self.method_for(gaze)).each(self.variables, load, count, size, longest)
        for output in tqdm(outputs, total=count, unit="image", disable=None, leave=False, delay=1):
            if not np.isfinite(output["probabilities"]).all():
                raise UserError(f"The weights of {self.run} give probabilities that are not finite.")
            yield output

    def predict(
        self, images: Image | Sequence[Image], gaze: GivenGaze = None, batch_size: int | None = None
    ) -> list[Prediction]:
        """Images are files, folders or arrays. `gaze` is a file, or each image's `Fixations` or heat map.

        The first image that cannot be used raises a `UserError`.
        """
        predictions = []
        with contextlib.closing(self.predict_each(images, gaze, batch_size)) as results:
            for result in results:
                if isinstance(result, Failure):
                    raise UserError(result.error)
                predictions.append(result)
        return predictions

    def predict_each(
        self, images: Image | Sequence[Image], gaze: GivenGaze = None, batch_size: int | None = None
    ) -> Generator[Prediction | Failure, None, None]:
        """Like `predict`, but it yields each result when it is ready, and a `Failure` for an unusable image."""
        found = expand_images(images)
        gazes = self._gaze_for(found, gaze)
        if not any(map(_is_usable, gazes)):
            self.method.require_gaze([_name_of(image, place) for place, image in enumerate(found)])
        if gaze is not None and not self.uses_gaze:
            log.warning(
                f"Warning: {self.config.name} takes no gaze when it predicts, so the gaze changes nothing."
            )
        settings = with_bit_depth(self.config.data, found)
        waiting: dict[int, Loaded | Failure] = {}  # Only the batches that are under way.

        def load(place: int) -> Arrays:
            name = _name_of(found[place], place)
            try:
                example, waiting[place] = self.read(name, found[place], gazes[place], settings)
                return example
            except UserError as error:
                waiting[place] = Failure(name, str(error))
                return self._example(blank_record(self.method.canvas))  # The batch keeps its compiled shape.

        each = self.outputs(load, len(found), gaze is not None, batch_size) if found else ()
        return (self._result(waiting.pop(place), outputs) for place, outputs in enumerate(each))

    def _example(self, record: Record) -> Arrays:
        """What the model takes, for an image without a row in labels.csv."""
        return self.method.input.example(record, None) | unlabelled(self.method.input.columns)

    def read(
        self, name: str, image: Path | np.ndarray, gaze: Gaze | None, settings: Settings
    ) -> tuple[Arrays, Loaded]:
        """One image as the model takes it, and what is known about it."""
        picture = as_picture(image, settings)
        if not _is_usable(gaze):
            self.method.require_gaze([name])
        record, frame = make_record(picture, settings, gaze), Frame.of(picture.size, settings)
        oddities = find_oddities(picture, Statistics.of(record, frame), self.run.record.appearance)
        return self._example(record), Loaded(name, frame, self.uses_gaze and _is_usable(gaze), oddities)

    def _result(self, loaded: Loaded | Failure, outputs: dict[str, Any]) -> Prediction | Failure:
        if isinstance(loaded, Failure):
            return loaded
        values = outputs.pop("probabilities")
        return Prediction(
            image=loaded.name,
            label=self.classes[values.argmax()],
            probabilities=dict(zip(self.classes, values.tolist(), strict=True)),
            used_gaze=loaded.used_gaze,
            frame=loaded.frame,
            outputs=outputs,
            warnings=loaded.oddities,
        )

    def _gaze_for(self, images: list[Path | np.ndarray], gaze: GivenGaze) -> Sequence[Gaze | None]:
        if isinstance(gaze, str | Path):
            paths = [image for image in images if isinstance(image, Path)]
            if len(paths) < len(images):
                raise UserError("A gaze file is joined by file name. With arrays, give a list of Fixations.")
            return read_gaze(local_path(gaze), paths, self.config.data)
        if gaze is not None and len(gaze) != len(images):
            raise UserError(f"There are {len(images)} images, but gaze for {len(gaze)}.")
        return [None] * len(images) if gaze is None else gaze


def _name_of(image: Path | np.ndarray, place: int) -> str:
    return str(image) if isinstance(image, Path) else f"array {place}"


def _is_usable(gaze: Gaze | None) -> bool:
    return gaze is not None and bool(gaze.any() if isinstance(gaze, np.ndarray) else len(gaze.usable()))


def load(
    run: str | Path | Run,
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: str = "best",
    devices: int | None = None,
    network: type[Model] | None = None,
    trust_code: bool = False,
) -> Predictor:
    """Opens a run's "best" or "latest" checkpoint.

    A run of the user's own model needs its class: pass `network`, or let the run's copy of the config file
    run, which needs `trust_code` unless this user trained it.
    """
    run, overrides = Run(local_path(run)), overrides or {}
    config = stored_config(run, overrides, network, trust_code)
    return Predictor(run, config, overrides, checkpoint, devices)

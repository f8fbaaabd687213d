"""`load`: a trained run, ready to predict."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from vcc_jax.data.examples import unlabelled
from vcc_jax.data.gaze import read_gaze
from vcc_jax.data.images import list_images
from vcc_jax.data.inputs import Arrays
from vcc_jax.data.records import Frame, Gaze, as_picture, make_record
from vcc_jax.errors import UserError
from vcc_jax.inference.stored_config import stored_config
from vcc_jax.models.base import Model
from vcc_jax.runs import Run
from vcc_jax.training.checkpoints import Slot
from vcc_jax.training.devices import select_devices
from vcc_jax.training.forward import Forward
from vcc_jax.training.method import Method
from vcc_jax.training.record import read_summary

log = logging.getLogger(__name__)

Image = str | Path | np.ndarray


@dataclasses.dataclass(frozen=True)
class Prediction:
    image: str  # Its path, or its place among the arrays.
    label: str
    probabilities: dict[str, float]
    used_gaze: bool
    frame: Frame = dataclasses.field(repr=False)
    # On the canvas: any of "attention", "heads", "patch_weights", "windows" and "patch_valid".
    outputs: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def attention(self) -> Float[np.ndarray, "h w"] | None:
        """The generated attention over the image, at the image's size."""
        return self.frame.map_to_image(self.outputs["attention"]) if "attention" in self.outputs else None

    def to_json(self) -> dict[str, Any]:
        result = {"image": self.image, "label": self.label, "probabilities": self.probabilities}
        heads = self.outputs.get("heads", {})
        named = {
            name: dict(zip(self.probabilities, values.tolist(), strict=True))
            for name, values in heads.items()
        }
        return result | {"used_gaze": self.used_gaze} | ({"heads": named} if named else {})


def expand_images(images: Image | Sequence[Image]) -> list[Path | np.ndarray]:
    """In the order given, with each folder replaced by the images in it."""
    found: list[Path | np.ndarray] = []
    is_one = isinstance(images, str | Path) or (isinstance(images, np.ndarray) and images.ndim < 4)
    given: Any = [images] if is_one else images
    for image in given:
        if isinstance(image, np.ndarray):
            found.append(image)
        elif not (path := Path(str(image))).is_dir():
            found.append(path)
        elif inside := list_images(path):
            found += inside
        else:
            raise UserError(f"{path} holds no images.")
    return found


class Predictor:
    """Made by `load`."""

    def __init__(self, run: Run, config: Any, checkpoint: str, devices: int | None) -> None:
        self.run, self.config = run, config
        self.classes: tuple[str, ...] = tuple(run.info["classes"])
        self.devices = select_devices(devices)
        self.method = Method.from_config(config, len(self.classes), run.info.get("domains", 1))
        self.summary = read_summary(run)
        slot = Slot(run.checkpoints / checkpoint)
        if (notes := slot.notes()) is None:
            raise UserError(
                f"{run} has no {checkpoint} checkpoint. It is saved at each validation: train for longer."
            )
        self.notes: dict[str, Any] = notes
        with self.method.numerics():
            self.variables = self.devices.replicate(
                self.method.cast(slot.restore(self.method.variable_shapes()))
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
        self,
        images: Image | Sequence[Image],
        gaze: str | Path | Sequence[Gaze | None] | None = None,
        batch_size: int | None = None,
    ) -> list[Prediction]:
        """Images are files, folders or arrays. `gaze` is a file, or each image's `Fixations` or heat map."""
        found = expand_images(images)
        names = [
            str(image) if isinstance(image, Path) else f"array {place}" for place, image in enumerate(found)
        ]
        gazes = self._gaze_for(found, gaze)
        self.method.require_gaze(
            [name for name, own in zip(names, gazes, strict=True) if not _is_usable(own)]
        )
        if gaze is not None and not self.uses_gaze:
            log.warning(
                f"Warning: {self.config.name} takes no gaze when it predicts, so the gaze changes nothing."
            )
        frames: dict[int, Frame] = {}

        def load(place: int) -> Arrays:
            picture = as_picture(found[place], self.config.data)
            frames[place] = Frame.of(picture.size, self.config.data)
            record = make_record(picture, self.config.data, gazes[place])
            return self.method.input.example(record, None) | unlabelled(self.method.input.columns)

        predictions = []
        for place, outputs in enumerate(
            self.outputs(load, len(found), gaze is not None, batch_size) if found else ()
        ):
            values = outputs.pop("probabilities")
            label, probabilities = (
                self.classes[values.argmax()],
                dict(zip(self.classes, values.tolist(), strict=True)),
            )
            used = self.uses_gaze and _is_usable(gazes[place])
            predictions.append(Prediction(names[place], label, probabilities, used, frames[place], outputs))
        return predictions

    def _gaze_for(
        self, images: list[Path | np.ndarray], gaze: str | Path | Sequence[Gaze | None] | None
    ) -> Sequence[Gaze | None]:
        if isinstance(gaze, str | Path):
            paths = [image for image in images if isinstance(image, Path)]
            if len(paths) < len(images):
                raise UserError("A gaze file is joined by file name. With arrays, give a list of Fixations.")
            return read_gaze(Path(gaze), paths, self.config.data)
        if gaze is not None and len(gaze) != len(images):
            raise UserError(f"There are {len(images)} images, but gaze for {len(gaze)}.")
        return [None] * len(images) if gaze is None else gaze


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
    run = Run(Path(run))
    return Predictor(run, stored_config(run, overrides or {}, network, trust_code), checkpoint, devices)

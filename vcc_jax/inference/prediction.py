"""What a predictor says about one image."""

import abc
import contextlib
import dataclasses
from collections.abc import Generator, Sequence

import jax
import numpy as np
from jaxtyping import Float

from vcc_jax.errors import UserError
from vcc_jax.inference.given_images import GivenGaze, Image
from vcc_jax.records.canvas import Frame
from vcc_jax.runtime.forward import HostOutputs


@dataclasses.dataclass(frozen=True)
class Prediction:
    image: str  # Its path, or its place among the arrays.
    label: str  # Of a multi-label run, the findings above 0.5, as in "edema; mass", or "none".
    probabilities: dict[str, float]
    used_gaze: bool
    frame: Frame = dataclasses.field(repr=False)
    # "log_probabilities" and, on the canvas, any of "attention", "graph_attention", "heads", "patch_weights",
    # "windows" and "patch_valid". Also each output that was asked for by name.
    outputs: HostOutputs = dataclasses.field(repr=False)
    warnings: tuple[str, ...] = ()  # How the image differs from those that the model was trained on.
    members: tuple["Prediction", ...] = dataclasses.field(default=(), repr=False)  # Of an ensemble.

    @property
    def attention(self) -> Float[np.ndarray, "h w"] | None:
        """The generated attention over the image, at the image's size. An ensemble's is its members' mean."""
        if self.members:
            maps = [own for member in self.members if (own := member.attention) is not None]
            return np.mean(maps, axis=0) if maps else None
        return self.frame.map_to_image(self.outputs["attention"]) if "attention" in self.outputs else None

    def arrays(self, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """The named outputs. The parts of a dict or a list are named like "heads/h1" and "stages/0"."""
        leaves = jax.tree.leaves_with_path({name: self.outputs[name] for name in outputs})
        return {jax.tree_util.keystr(path, simple=True, separator="/"): values for path, values in leaves}

    def to_json(self, outputs: Sequence[str] = ()) -> dict[str, object]:
        result: dict[str, object] = {
            "image": self.image,
            "label": self.label,
            "probabilities": self.probabilities,
            "used_gaze": self.used_gaze,
            "warnings": list(self.warnings),
        }
        if not self.members and (heads := self.outputs.get("heads")):
            classes = list(self.probabilities)
            result["heads"] = {
                name: dict(zip(classes, own.tolist(), strict=True)) for name, own in heads.items()
            }
        if outputs:
            arrays = self.arrays(outputs).items()
            result["outputs"] = {
                name: np.where(np.isfinite(own), own, np.array(None)).tolist() for name, own in arrays
            }
        return result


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


def output_names(outputs: str | Sequence[str]) -> tuple[str, ...]:
    return (outputs,) if isinstance(outputs, str) else tuple(outputs)


class Predicts(abc.ABC):
    """A loaded run, or an ensemble of them."""

    @abc.abstractmethod
    def predict_each(
        self,
        images: Image | Sequence[Image],
        gaze: GivenGaze = None,
        batch_size: int | None = None,
        *,
        outputs: str | Sequence[str] = (),
    ) -> Generator[Prediction | Failure, None, None]:
        """Like `predict`, but it yields each result when it is ready, and a `Failure` for an unusable image."""

    def predict(
        self,
        images: Image | Sequence[Image],
        gaze: GivenGaze = None,
        batch_size: int | None = None,
        *,
        outputs: str | Sequence[str] = (),
    ) -> list[Prediction]:
        """Images are files, folders or arrays. `gaze` is a file, or each image's `Fixations` or heat map.

        `outputs` names more of the model's outputs to keep, such as "features". The first image that cannot
        be used raises a `UserError`.
        """
        predictions = []
        with contextlib.closing(self.predict_each(images, gaze, batch_size, outputs=outputs)) as results:
            for result in results:
                if isinstance(result, Failure):
                    raise UserError(result.error)
                predictions.append(result)
        return predictions

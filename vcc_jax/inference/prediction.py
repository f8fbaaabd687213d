"""What a predictor says about one image."""

import dataclasses

import numpy as np
from jaxtyping import Float

from vcc_jax.records.canvas import Frame
from vcc_jax.runtime.forward import HostOutputs


@dataclasses.dataclass(frozen=True)
class Prediction:
    image: str  # Its path, or its place among the arrays.
    label: str
    probabilities: dict[str, float]
    used_gaze: bool
    frame: Frame = dataclasses.field(repr=False)
    # "log_probabilities" and, on the canvas, any of "attention", "graph_attention", "heads", "patch_weights",
    # "windows" and "patch_valid".
    outputs: HostOutputs = dataclasses.field(repr=False)
    warnings: tuple[str, ...] = ()  # How the image differs from those that the model was trained on.

    @property
    def attention(self) -> Float[np.ndarray, "h w"] | None:
        """The generated attention over the image, at the image's size."""
        return self.frame.map_to_image(self.outputs["attention"]) if "attention" in self.outputs else None

    def to_json(self) -> dict[str, object]:
        result: dict[str, object] = {
            "image": self.image,
            "label": self.label,
            "probabilities": self.probabilities,
            "used_gaze": self.used_gaze,
            "warnings": list(self.warnings),
        }
        if heads := self.outputs.get("heads"):
            classes = list(self.probabilities)
            result["heads"] = {
                name: dict(zip(classes, own.tolist(), strict=True)) for name, own in heads.items()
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

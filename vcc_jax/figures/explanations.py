"""What a run makes of some images: everything that the figures draw."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from vcc_jax.batches.examples import Example
from vcc_jax.errors import UserError, choose
from vcc_jax.figures.nodes import NodeView, view_node
from vcc_jax.figures.subjects import Subject
from vcc_jax.inference.grad_cam import GRAD_CAM_OUTPUTS, PREDICTED, grad_cam
from vcc_jax.inference.prediction import Loaded
from vcc_jax.inference.predictor import Predictor
from vcc_jax.records.canvas import Frame, resize

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Choices:
    """What to explain. The defaults: the predicted class, and the node at the peak of attention."""

    target: str | None = None
    node: tuple[float, float] | None = None  # x and y in the image's pixels.
    block: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    subject: Subject
    method: str
    frame: Frame
    target: str
    probability: float  # The target's.
    used_gaze: bool
    # On the canvas: any of "grad_cam", "attention", "patch_weights", "windows" and "patch_valid".
    outputs: dict[str, Any]
    node: NodeView | None
    is_flagged: bool = False  # Whether the image is unlike those that the model was trained on.

    def map(self, name: str) -> Float[np.ndarray, "h w"]:
        """An output without its padding."""
        return resize(self.outputs[name], self.frame.canvas)[self.frame.box]


def _node_place(
    subject: Subject, frame: Frame, outputs: dict[str, Any], choices: Choices
) -> tuple[float, float]:
    """As fractions of the canvas."""
    height, width = subject.size
    if choices.node is not None:
        x, y = choices.node
        if not (0 <= x < width and 0 <= y < height):
            raise UserError(f"--node {x:g} {y:g} is outside {subject.path}, of {width} x {height} pixels.")
        return frame.to_canvas(x / width, y / height)
    for name in ("attention", "grad_cam"):
        if name in outputs and np.ptp(values := resize(outputs[name], frame.canvas)[frame.box]):
            row, column = np.unravel_index(values.argmax(), values.shape)
            return frame.to_canvas((column + 0.5) / values.shape[1], (row + 0.5) / values.shape[0])
    return 0.5, 0.5


def explanations_of(
    predictor: Predictor, name: str, subjects: Sequence[Subject], gaze: bool, choices: Choices
) -> list[Explanation]:
    """With `gaze`, a model that can do without the subjects' gaze is given it too."""
    method, classes, settings = predictor.method_for(gaze), predictor.classes, predictor.settings.data
    predictor.method.require_gaze([subject.name for subject in subjects if subject.gaze is None])
    numbers = {own: number for number, own in enumerate(classes)}
    target = PREDICTED if choices.target is None else choose(numbers, choices.target, "class")

    loaded: dict[int, Loaded] = {}

    def load(place: int) -> Example:
        subject = subjects[place]
        own = dataclasses.replace(settings, bit_depth=settings.bit_depth or subject.bit_depth)
        example, loaded[place] = predictor.read(subject.name, subject.path, subject.gaze, own)
        return example | {"target": np.array(target, np.int32)}

    found = []
    # One image at a time: a single compilation serves any number, and graphs are large.
    each = predictor.outputs(
        load, len(subjects), gaze, 1, compute=grad_cam, names=(*GRAD_CAM_OUTPUTS, "graphs")
    )
    for place, (subject, outputs) in enumerate(zip(subjects, each, strict=True)):
        probabilities, frame, oddities = outputs["probabilities"], loaded[place].frame, loaded[place].oddities
        if oddities:
            log.warning(f"Warning: {name} flags {subject.path}. {' '.join(oddities)}")
        task, node = predictor.task, None
        shown = int(task.class_to_explain(task.decide(probabilities))) if target == PREDICTED else target
        if graphs := outputs.pop("graphs", None):
            x, y = _node_place(subject, frame, outputs, choices)
            with method.numerics():
                node = view_node(graphs, choices.block, x, y, getattr(method.model, "alpha", 0.0))
        used = method.needs_gaze() and subject.gaze is not None
        probability = float(probabilities[shown])
        found.append(
            Explanation(
                subject, name, frame, classes[shown], probability, used, outputs, node, bool(oddities)
            )
        )
    return found

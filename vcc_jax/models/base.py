"""What the trainer and the predictor ask of a model."""

from typing import ClassVar

import flax.linen as nn

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.layers.backbone import Backbone
from vcc_jax.layers.context import Context
from vcc_jax.ops.cells import Centres, tiled_centres

# By a submodule's path: its backbone, or "vig/SIZE" or "vig_head/SIZE" for the parts of a ViG.
PretrainedParts = dict[str, Backbone | str]


class Model(nn.Module):
    """A pure module from a batch to named outputs. The keys of `config.model` set its fields.

    "logits" is the only output that it must give; `Outputs` lists the others that have a meaning.
    A field called `domains` is set to the number of domains in the training split.
    """

    classes: int

    # Numeric fields that are arguments of the compiled step, so that a sweep over them compiles once.
    traced: ClassVar[tuple[str, ...]] = ()

    def __call__(self, batch: Batch, context: Context) -> Outputs:
        raise NotImplementedError

    @nn.nowrap
    def needs_gaze(self) -> bool:
        """Whether a prediction is impossible without gaze."""
        return False

    @nn.nowrap
    def gaze_guided_fields(self) -> tuple[str, ...]:
        """The fields that, until they are set to 0, let gaze guide its training without a loss term."""
        return ()

    @nn.nowrap
    def with_gaze(self) -> "Model | None":
        """The model, over the same weights, that predicts with a reader's gaze; None if it has no use for it."""
        return self if self.needs_gaze() else None

    @nn.nowrap
    def pretrained_parts(self) -> PretrainedParts:
        """Which submodules `pretrained` fills."""
        return {}

    @nn.nowrap
    def cell_centres(self, side: int, cells: int) -> Centres:
        """Where the receptive fields of a tapped map's `cells` are centred, along an image's `side` in pixels.

        Pixel i spans i to i + 1. Unless the part "backbone" says otherwise, the cells tile the image.
        """
        backbone = self.pretrained_parts().get("backbone")
        if isinstance(backbone, Backbone):
            return backbone.cell_centres(side, cells)
        return tiled_centres(side, cells)

"""What the trainer and the predictor ask of a model."""

from typing import ClassVar

import flax.linen as nn

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.layers.backbone import Backbone
from vcc_jax.layers.context import Context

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

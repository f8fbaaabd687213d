"""VCC-Net's visual attention generator."""

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Outputs
from vcc_jax.layers.basic import ConvNorm, NormedHead, checkpointed
from vcc_jax.layers.context import Context
from vcc_jax.layers.graph import Decoder, ResidualConv
from vcc_jax.models.backbones.vig import PyramidViG, Stem, size_named
from vcc_jax.ops.elementwise import widen

# The soft decoder is trained towards this multiple of y_soft, as in the authors' code.
SOFT_SCALE = 10.0
# Its ReLU could otherwise be dead from the first step.
SOFT_INITIAL_BIAS = 0.5


class ConvEncoder(nn.Module):
    """ViG's stem and widths, with a residual block for each stage's graph blocks."""

    size: str

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> list[Float[Array, "b _ _ _"]]:
        widths = size_named(self.size).widths
        x = Stem(widths[0], name="stem")(image, context)
        stages = []
        for stage, width in enumerate(widths):
            if stage:
                x = ConvNorm(width, 3, 2, name=f"down{stage}")(x, context)
            x = checkpointed(ResidualConv, context)(width, name=f"block{stage}")(x, context)
            stages.append(x)
        return stages


class Generator(nn.Module):
    """Predicts where a reader would look. `kind` is "gnn_cnn" (encoder, then decoders), "gnn" or "cnn"."""

    classes: int
    kind: str = "gnn_cnn"
    size: str = "s"
    neighbours: int = 9
    distance: str = "squared"
    dropout: Float[Array, ""] | float = 0.5

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> Outputs:
        if self.kind == "cnn":
            stages = ConvEncoder(self.size, name="encoder")(image, context)
        else:
            stages, _ = PyramidViG(self.size, self.neighbours, self.distance, name="encoder")(image, context)
        graph = self.kind == "gnn"
        soft = nn.relu(widen(Decoder(1, SOFT_INITIAL_BIAS, graph, name="soft")(stages, context)[..., 0]))
        outputs: Outputs = {"soft": soft, "attention": soft / SOFT_SCALE}
        if context.train or context.all_outputs:
            outputs["hard"] = nn.softmax(widen(Decoder(2, graph=graph, name="hard")(stages, context)))
            widths = size_named(self.size).widths
            x = nn.relu(ConvNorm(widths[2], name="aux0")(stages[-1], context))
            x = nn.relu(ConvNorm(widths[1], name="aux1")(x, context))
            head = NormedHead(widths[:1], self.classes, self.dropout, name="aux_head")
            outputs["aux_logits"] = head(x, context)
        return outputs

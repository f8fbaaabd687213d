"""Classification heads."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.layers.basic import ConvNorm, Dropout, Linear
from vcc_jax.layers.context import Context
from vcc_jax.layers.initialisers import Initialiser, fan_in_uniform
from vcc_jax.ops.elementwise import gelu, widen


class NormedHead(nn.Module):
    """A global mean, then hidden layers with batch norm, GELU and dropout, then the logits."""

    widths: Sequence[int]
    classes: int
    dropout: Float[Array, ""] | float = 0.0
    kernel_init: Initialiser = fan_in_uniform

    @nn.compact
    def __call__(self, features: Float[Array, "b h w c"], context: Context) -> Float[Array, "b classes"]:
        x = widen(features).mean((1, 2))
        for index, width in enumerate(self.widths):
            x = gelu(ConvNorm(width, kernel_init=self.kernel_init, name=f"hidden{index}")(x, context))
            x = Dropout(self.dropout, name=f"dropout{index}")(x, context)
        return Linear(self.classes, kernel_init=self.kernel_init, name="logits")(x)

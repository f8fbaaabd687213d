"""The generator's U-Net decoder."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.layers.basic import BatchNorm, Conv, ConvNorm, Upsample, checkpointed, normed, parameter
from vcc_jax.layers.context import Context
from vcc_jax.layers.folding import folded
from vcc_jax.layers.graph import GraphBlock
from vcc_jax.layers.initialisers import constant, fan_in_uniform
from vcc_jax.ops.convolution import upsample


class ResidualConv(nn.Module):
    """Two pre-activated 3x3 convolutions beside a 3x3 shortcut."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], context: Context) -> Float[Array, "b h w d"]:
        y = ConvNorm(self.features, 3, name="first")(nn.relu(BatchNorm(name="norm")(x, context)), context)
        y = Conv(self.features, name="second")(nn.relu(y))
        return y + ConvNorm(self.features, 3, name="shortcut")(x, context)


class MapHead(nn.Module):
    """From stride 4 to the image's size."""

    channels: int
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], context: Context) -> Float[Array, "b 4*h 4*w channels"]:
        width = x.shape[-1]
        x = nn.relu(ConvNorm(width, 3, name="first")(x, context))
        x = nn.relu(normed(Upsample(width // 2, name="up1"), BatchNorm(name="norm"), x, context))
        x = nn.relu(ConvNorm(width // 2, 3, name="second")(x, context))
        # The last upsampling and the output layer have nothing between them. As one layer, they never
        # make the many-channelled map at full size.
        up = parameter(self, "up2_kernel", fan_in_uniform, (2, 2, width // 2, width // 4))
        up_bias = parameter(self, "up2_bias", constant(0), (width // 4,))
        out = parameter(self, "out_kernel", fan_in_uniform, (width // 4, self.channels))
        out_bias = parameter(self, "out_bias", constant(self.initial_bias), (self.channels,))
        kernel, bias = folded(self, "out", lambda: ((up @ out).astype(x.dtype), up_bias @ out + out_bias))
        return upsample(x, kernel) + bias


class Decoder(nn.Module):
    """Joins an encoder's four stages, coarsest first. With `graph`, graph blocks do the mixing."""

    channels: int
    initial_bias: float = 0.0
    graph: bool = False

    @nn.compact
    def __call__(
        self, stages: Sequence[Float[Array, "b _ _ _"]], context: Context
    ) -> Float[Array, "b h w channels"]:
        z = stages[-1]
        for level, skip in enumerate(reversed(stages[:-1])):
            joined = jnp.concatenate([Upsample(z.shape[-1], name=f"up{level}")(z), skip], -1)
            if self.graph:
                z = ConvNorm(skip.shape[-1], name=f"join{level}")(joined, context)
                z, _ = checkpointed(GraphBlock, context)(pooling=2**level, name=f"block{level}")(z, context)
            else:
                z = checkpointed(ResidualConv, context)(skip.shape[-1], name=f"block{level}")(joined, context)
        return checkpointed(MapHead, context)(self.channels, self.initial_bias, name="head")(z, context)

"""ConvNeXt-T (Liu et al., CVPR 2022). Layers carry timm's names."""

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.layers.backbone import FeatureMaps, Pyramid
from vcc_jax.layers.basic import Conv, checkpointed, constant, parameter, small_normal
from vcc_jax.layers.context import Context
from vcc_jax.layers.transformer import MLP, LayerNorm, Patches

DEPTHS, WIDTHS = (3, 3, 9, 3), (96, 192, 384, 768)
EPSILON = 1e-6
INITIAL_SCALE = 1e-6


class Block(nn.Module):
    """A 7x7 depthwise convolution, a layer norm and an MLP, beside a shortcut."""

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        width = x.shape[-1]
        y = Conv(width, 7, groups=width, kernel_init=small_normal, name="conv_dw")(x)
        y = MLP(name="mlp")(LayerNorm(EPSILON, name="norm")(y))
        return x + y * parameter(self, "gamma", constant(INITIAL_SCALE), (width,)).astype(x.dtype)


class ConvNeXt(Pyramid):
    """Returns the four stages' maps, at strides 4 to 32."""

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> FeatureMaps:
        x = LayerNorm(EPSILON, name="stem_1")(Patches(WIDTHS[0], 4, name="stem_0")(image))
        maps = []
        for stage, (depth, width) in enumerate(zip(DEPTHS, WIDTHS, strict=True)):
            if stage:
                maps.append(context.tap(x))
                x = LayerNorm(EPSILON, name=f"stages_{stage}_downsample_0")(maps[-1])
                x = Patches(width, 2, name=f"stages_{stage}_downsample_1")(x)
            for index in range(depth):
                x = checkpointed(Block, context)(name=f"stages_{stage}_blocks_{index}")(x)
        return [*maps, x]

    @nn.nowrap
    def default_weights(self) -> str:
        return "convnext_tiny.fb_in22k_ft_in1k"

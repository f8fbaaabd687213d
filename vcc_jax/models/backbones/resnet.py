"""ResNet (He et al., CVPR 2016). Layers carry timm's names."""

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.layers.backbone import FeatureMaps, Pyramid
from vcc_jax.layers.basic import BatchNorm, Conv, checkpointed, he_normal, normed
from vcc_jax.layers.context import Context
from vcc_jax.ops.resampling import overlapping_max_pool


def _conv(features: int, size: int, stride: int, name: str) -> Conv:
    return Conv(features, size, stride, use_bias=False, kernel_init=he_normal, name=name)


class Block(nn.Module):
    """Two 3x3 convolutions, or a bottleneck that ends at four times the width."""

    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], context: Context) -> Float[Array, "b h/stride w/stride d"]:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        y = x
        for number, layer in enumerate(layers, 1):
            conv, norm = _conv(*layer, f"conv{number}"), BatchNorm(name=f"bn{number}")
            y = normed(conv, norm, nn.relu(y) if number > 1 else y, context)
        if self.stride > 1 or y.shape != x.shape:
            x = normed(
                _conv(y.shape[-1], 1, self.stride, "downsample_0"), BatchNorm(name="downsample_1"), x, context
            )
        return nn.relu(x + y)


class ResNet(Pyramid):
    """Returns F1 to F5, at strides 2 to 32. A stage without blocks only pools."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    widths: tuple[int, ...] = (64, 128, 256, 512)
    bottleneck: bool = False
    weights: str | None = None

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> FeatureMaps:
        x = nn.relu(normed(_conv(self.widths[0], 7, 2, "conv1"), BatchNorm(name="bn1"), image, context))
        maps = [x]
        x = overlapping_max_pool(x)
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True), 1):
            stride = 1 if stage == 1 else 2
            if not depth:
                x = nn.avg_pool(x, (stride, stride), (stride, stride), "SAME", count_include_pad=False)
            for index in range(depth):
                step = stride if index == 0 else 1
                name = f"layer{stage}_{index}"
                x = checkpointed(Block, context)(width, step, self.bottleneck, name=name)(x, context)
            x = context.tap(x) if stage < len(self.depths) else x  # The model marks its last map itself.
            maps.append(x)
        return maps

    @nn.nowrap
    def default_weights(self) -> str | None:
        return self.weights

"""VGG-16's convolutions (Simonyan and Zisserman, ICLR 2015)."""

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.layers.basic import Conv, checkpointed
from vcc_jax.layers.context import Context
from vcc_jax.layers.initialisers import he_normal
from vcc_jax.ops.pooling import pool


class Group(nn.Module):
    """3x3 convolutions closed by a max-pool. `first` is the first one's place in timm's list of layers."""

    width: int
    depth: int
    first: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h/2 w/2 width"]:
        for index in range(self.depth):
            x = nn.relu(Conv(self.width, kernel_init=he_normal, name=f"features_{self.first + 2 * index}")(x))
        return pool(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2], 2, "max")


class VGG(nn.Module):
    """Returns F1 to F5, at strides 2 to 32."""

    depths: tuple[int, ...] = (2, 2, 3, 3, 3)
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> list[Float[Array, "b _ _ _"]]:
        x, maps, first = image, [], 0
        for group, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            x = checkpointed(Group, context)(width, depth, first, name=f"group{group}")(x)
            x = context.tap(x) if group < len(self.depths) - 1 else x  # The model marks its last map itself.
            maps.append(x)
            first += 2 * depth + 1
        return maps

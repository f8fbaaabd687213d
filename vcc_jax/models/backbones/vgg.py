"""VGG-16's convolutions (Simonyan and Zisserman, ICLR 2015)."""

import flax.linen as nn
from jaxtyping import Array, Float

from vcc_jax.layers.backbone import FeatureMaps, Pyramid, Tensors
from vcc_jax.layers.basic import Conv, checkpointed, he_normal
from vcc_jax.layers.context import Context
from vcc_jax.ops.resampling import pool, whole_cells


class Group(nn.Module):
    """3x3 convolutions closed by a max-pool. `first` is the first one's place in timm's list of layers."""

    width: int
    depth: int
    first: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h/2 w/2 width"]:
        for index in range(self.depth):
            x = nn.relu(Conv(self.width, kernel_init=he_normal, name=f"features_{self.first + 2 * index}")(x))
        return pool(whole_cells(x, 2), 2, "max")


class VGG(Pyramid):
    """Returns F1 to F5, at strides 2 to 32."""

    depths: tuple[int, ...] = (2, 2, 3, 3, 3)
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> FeatureMaps:
        x, maps, first = image, [], 0
        for group, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            x = checkpointed(Group, context)(width, depth, first, name=f"group{group}")(x)
            x = context.tap(x) if group < len(self.depths) - 1 else x  # The model marks its last map itself.
            maps.append(x)
            first += 2 * depth + 1
        return maps

    @nn.nowrap
    def default_weights(self) -> str:
        return "vgg16.tv_in1k"

    @nn.nowrap
    def renamed(self, tensors: Tensors) -> Tensors:
        """timm lists the layers without groups: a convolution and a ReLU for each of ours, then the pool."""
        groups = [group for group, depth in enumerate(self.depths) for _ in range(2 * depth + 1)]
        prefixes = {f"features.{place}": f"group{group}." for place, group in enumerate(groups)}
        return {prefixes.get(name.rpartition(".")[0], "") + name: tensor for name, tensor in tensors.items()}

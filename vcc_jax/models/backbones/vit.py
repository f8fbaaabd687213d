"""The Vision Transformer (Dosovitskiy et al., ICLR 2021). Layers carry timm's names."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.errors import choose
from vcc_jax.layers.basic import checkpointed, parameter
from vcc_jax.layers.context import Context
from vcc_jax.layers.initialisers import constant, small_normal
from vcc_jax.layers.transformer import Block, LayerNorm, PatchEmbedding

PATCH = 16
EPSILON = 1e-6

Tokens = Float[Array, "b 1+n c"]  # The class token first.
Encoded = tuple[Float[Array, "b c"], Float[Array, "b h/16 w/16 c"]]


class Size(NamedTuple):
    width: int
    depth: int
    heads: int
    position_grid: int = 14


SIZES = {"pico": Size(16, 2, 2, 4), "nano": Size(96, 4, 3, 8), "s": Size(384, 12, 6)}


def size_named(name: str) -> Size:
    return choose(SIZES, name.lower(), "ViT size")


class VisionTransformer(nn.Module):
    """Returns the class token, and the patch tokens that enter the last block: later ones reach no logit."""

    size: str = "s"

    @nn.compact
    def __call__(self, image: Float[Array, "b h w 3"], context: Context) -> Encoded:
        tokens, positions = self.embed(image)
        return self.last_block(self.first_blocks(tokens + positions, context), image, context)

    @nn.nowrap
    def embed(self, image: Float[Array, "b h w 3"]) -> tuple[Tokens, Float[Array, "1 1+n c"]]:
        """The tokens and their positions. The table is resized to the image's grid."""
        width, _, _, grid = size_named(self.size)
        patches = PatchEmbedding(width, PATCH, name="patch_embed")(image)
        first = parameter(self, "cls_token", constant(0), (1, 1, width)).astype(image.dtype)
        table = parameter(self, "pos_embed", small_normal, (1, 1 + grid * grid, width))
        resized = jax.image.resize(table[0, 1:].reshape(grid, grid, width), patches.shape[1:], "bicubic")
        positions = jnp.concatenate([table[:, :1], resized.reshape(1, -1, width)], 1)
        tokens = jnp.concatenate([first.repeat(len(image), 0), patches.reshape(len(image), -1, width)], 1)
        return tokens, positions.astype(image.dtype)

    @nn.nowrap
    def block(self, index: int, context: Context) -> Block:
        return checkpointed(Block, context)(size_named(self.size).heads, EPSILON, name=f"blocks_{index}")

    @nn.nowrap
    def first_blocks(self, x: Tokens, context: Context, bias: Array | None = None) -> Tokens:
        """All but the last."""
        for index in range(size_named(self.size).depth - 1):
            x = self.block(index, context)(x, context, bias)
        return x

    @nn.nowrap
    def last_block(self, x: Tokens, image: Float[Array, "b h w 3"], context: Context) -> Encoded:
        features = context.tap(x[:, 1:].reshape(len(x), image.shape[1] // PATCH, -1, x.shape[-1]))
        x = jnp.concatenate([x[:, :1], features.reshape(x[:, 1:].shape)], 1)
        x = self.block(size_named(self.size).depth - 1, context)(x, context)
        return LayerNorm(EPSILON, name="norm")(x[:, 0]), features

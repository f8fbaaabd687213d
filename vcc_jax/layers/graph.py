"""The Vision GNN block: a max-relative graph convolution, then a feed-forward layer."""

import functools
from collections.abc import Callable

import flax.linen as nn
from einops import rearrange
from jaxtyping import Array, Float

from vcc_jax.layers.basic import BatchNorm, ConvNorm, Gain, normed, parameter
from vcc_jax.layers.context import Context
from vcc_jax.layers.folding import folded
from vcc_jax.layers.initialisers import he_normal
from vcc_jax.layers.notices import notice
from vcc_jax.ops.convolution import by_group, paired_linear
from vcc_jax.ops.distances import Graph
from vcc_jax.ops.elementwise import gelu
from vcc_jax.ops.neighbours import find_neighbours, neighbour_max, within_reach
from vcc_jax.ops.platform import materialise
from vcc_jax.ops.pooling import pool

GROUPS = 4

# From the nodes' height, width and channels and the candidates' pooling, to a term added to D_f.
PositionOffset = Callable[[int, int, int, int], Float[Array, "n m"]]


def _in_rows(x: Float[Array, "b h w *c"]) -> Float[Array, "b h*w *c"]:
    return rearrange(x, "b h w ... -> b (h w) ...")


def _notice_lowering(k: int, dilation: int, candidates: int) -> None:
    used_k, used_dilation = within_reach(k, dilation, candidates)
    where = f"where a graph has only {candidates} to choose from"
    if used_k < k:
        notice(f"The number of neighbours k is lowered from {k} to {used_k} {where}.")
    elif used_dilation < dilation:
        notice(f"The neighbours' dilation is lowered to {used_dilation} {where}.")


def _with_subtraction(kernel: Float[Array, "2*c/groups d"]) -> Float[Array, "groups 2*c/groups d/groups"]:
    """From a map of (u, largest - u) to the same map of (u, largest)."""
    return by_group(kernel.at[::2].add(-kernel[1::2]), GROUPS)


class GraphBlock(nn.Module):
    """Given an attention map, its graph joins nodes that are close both in features and in attention."""

    neighbours: int = 9
    dilation: int = 1
    pooling: int = 1
    squared: bool = True
    position_offset: PositionOffset | None = None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "b h w c"],
        context: Context,
        attention: Float[Array, "b h w"] | None = None,
        alpha: Float[Array, ""] | float = 0.0,
    ) -> tuple[Float[Array, "b h w c"], Graph]:
        _, height, width, channels = x.shape
        layer = functools.partial(ConvNorm, kernel_init=he_normal)

        u = layer(channels, name="embed")(x, context)
        graph = Graph(
            _in_rows(u), _in_rows(pool(u, self.pooling, "mean")), grid=(height, width), squared=self.squared
        )
        if attention is not None:
            pooled = pool(attention, self.pooling, "max")
            graph = graph.replace(node_attention=_in_rows(attention), candidate_attention=_in_rows(pooled))
        offset = self.position_offset(height, width, channels, self.pooling) if self.position_offset else None
        _notice_lowering(self.neighbours, self.dilation, graph.candidates.shape[1])
        neighbours = find_neighbours(graph, self.neighbours, self.dilation, alpha, offset)

        largest = neighbour_max(graph.candidates, neighbours).reshape(u.shape)
        kernel = parameter(self, "mix", he_normal, (2 * channels // GROUPS, 2 * channels))

        def mix(u: Array, gain: Gain = None) -> Array:
            if gain is None:
                return paired_linear(u, largest - u, by_group(kernel.astype(u.dtype), GROUPS))
            kernels = folded(self, "mix_kernels", lambda: _with_subtraction(kernel * gain).astype(u.dtype))
            return paired_linear(u, largest, kernels)

        mixed = normed(mix, BatchNorm(input_bias=True, name="mix_norm"), u, context)
        # Left to fuse, each block's sum would be made again from all the earlier blocks' terms.
        x = materialise(x + layer(channels, name="project")(gelu(mixed), context))

        hidden = gelu(layer(4 * channels, name="expand")(x, context))
        graph = graph.replace(neighbours=neighbours, dilation=self.dilation)
        return materialise(x + layer(channels, name="contract")(hidden, context)), graph

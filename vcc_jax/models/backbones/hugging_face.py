"""From the tensor names of Hugging Face's `Dinov2Model` to timm's."""

import re

import numpy as np

from vcc_jax.layers.backbone import Tensors

_RENAMINGS = {
    r"^dinov2\.": "",  # A model with a head holds the encoder under this name.
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.attention\.attention\.": ".attn.",
    r"\.layer_scale(\d)\.lambda1$": r".ls\1.gamma",
    r"^layernorm\.": "norm.",
}


def _timm_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def with_timm_names(tensors: Tensors) -> Tensors:
    """Each block's queries, keys and values become one layer. Tensors with timm's names stay as they are."""
    renamed = {_timm_name(name): tensor for name, tensor in tensors.items()}
    for query in [name for name in renamed if ".attn.query." in name]:
        three = [query.replace(".query.", f".{role}.") for role in ("query", "key", "value")]
        if all(name in renamed and renamed[name].shape == renamed[query].shape for name in three):
            renamed[query.replace(".query.", ".qkv.")] = np.concatenate([renamed.pop(name) for name in three])
    return renamed

"""Optimisers. Their numbers may be traced, so one compilation serves every value."""

from collections.abc import Mapping
from typing import Any

import optax

from vcc_jax.errors import choose


def build_optimizer(name: str, numbers: Mapping[str, Any]) -> optax.GradientTransformation:
    """`numbers` has learning_rate and momentum, and may have weight_decay and clip_norm."""
    momentum = numbers["momentum"]
    # Each is the scaling, and whether its weight decay bypasses that scaling.
    scaling, decoupled = choose(
        {
            "adam": (optax.scale_by_adam(momentum), False),
            "adamw": (optax.scale_by_adam(momentum), True),
            "sgd": (optax.trace(momentum), False),
            "lion": (optax.scale_by_lion(momentum), True),
        },
        name,
        "train.optimizer",
    )
    clip = optax.clip_by_global_norm(numbers["clip_norm"]) if "clip_norm" in numbers else optax.identity()
    decay = (
        optax.add_decayed_weights(numbers["weight_decay"]) if "weight_decay" in numbers else optax.identity()
    )
    steps = {"clip": clip} | (
        {"scaling": scaling, "decay": decay} if decoupled else {"decay": decay, "scaling": scaling}
    )
    return optax.named_chain(*steps.items(), ("rate", optax.scale(-numbers["learning_rate"])))

"""Optimisers. Their numbers may be traced, so one compilation serves every value."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from jaxtyping import Array, Float

from vcc_jax.errors import choose


class OptimizerNumbers(NamedTuple):
    learning_rate: float | Float[Array, ""]
    momentum: float
    weight_decay: float | None = None  # None leaves it out of the compiled step, and likewise the clipping.
    clip_norm: float | None = None


class Optimizer(NamedTuple):
    scaling: Callable[[float], optax.GradientTransformation]  # Takes the momentum.
    decoupled: bool  # Whether the weight decay bypasses the scaling.


OPTIMIZERS = {
    "adam": Optimizer(optax.scale_by_adam, decoupled=False),
    "adamw": Optimizer(optax.scale_by_adam, decoupled=True),
    "sgd": Optimizer(optax.trace, decoupled=False),
    "lion": Optimizer(optax.scale_by_lion, decoupled=True),
}


def find_optimizer(name: str) -> Optimizer:
    return choose(OPTIMIZERS, name, "train.optimizer")


def build_optimizer(name: str, numbers: OptimizerNumbers) -> optax.GradientTransformation:
    optimizer = find_optimizer(name)
    clip = decay = optax.identity()
    if numbers.clip_norm is not None:
        clip = optax.clip_by_global_norm(numbers.clip_norm)
    if numbers.weight_decay is not None:
        decay = optax.add_decayed_weights(numbers.weight_decay)
    middle = [("decay", decay), ("scaling", optimizer.scaling(numbers.momentum))]
    if optimizer.decoupled:
        middle.reverse()
    return optax.named_chain(("clip", clip), *middle, ("rate", optax.scale(-numbers.learning_rate)))

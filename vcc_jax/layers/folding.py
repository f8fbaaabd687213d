"""Weights that prediction works out once, such as a kernel with its batch norm multiplied in.

`Method.folded` fills the collection. Layers that find no entry there compute as they do in training.
"""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn

FOLDED = "folded"

Arrays = TypeVar("Arrays")  # An array, or a tuple of them.


def _is_making(module: nn.Module) -> bool:
    return module.is_mutable_collection(FOLDED) and not module.is_initializing()


def is_folding(module: nn.Module) -> bool:
    """Whether the module is making its folded weights, or has them."""
    return _is_making(module) or (module.scope is not None and not module.scope.is_collection_empty(FOLDED))


def folded(module: nn.Module, name: str, make: Callable[[], Arrays]) -> Arrays:
    """`make` must read nothing but the model's variables. It is called each time unless the module is folding."""
    if module.has_variable(FOLDED, name):
        return module.get_variable(FOLDED, name)
    arrays = make()
    if _is_making(module):
        module.put_variable(FOLDED, name, arrays)
    return arrays

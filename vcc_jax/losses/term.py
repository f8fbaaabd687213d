"""What a loss term returns, and what a shipped one declares about itself."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vcc_jax.batches.batch import Batch, Outputs, named_output
from vcc_jax.ops.elementwise import per_example, widen


class Term(NamedTuple):
    """A term's value is its total over all devices divided by its count over all devices."""

    total: Float[Array, ""]
    count: Float[Array, ""]  # type: ignore[assignment]  # It hides tuple.count.

    @classmethod
    def mean_of(cls, values: Float[Array, "*b"], keep: Bool[Array, "*b"]) -> "Term":
        """The mean of the values that are kept."""
        if values.shape != keep.shape:
            raise ValueError(
                f"A term needs one value for each entry of its mask: {values.shape} against {keep.shape}."
            )
        values = widen(values)
        return cls(jnp.where(keep, values, 0).sum(), keep.sum(dtype=values.dtype))


Need = Literal["nothing", "gaze", "fixations", "masks"]
Function = TypeVar("Function", bound=Callable[..., Term])


@dataclasses.dataclass(frozen=True)
class Traits:
    per_example: bool  # No row's share of the total or count depends on another row.
    needs: Need  # Of the training cases, to train anything.


# By identity: an attribute would be copied to a wrapper, of which it may not be true.
_TRAITS: dict[int, Traits] = {}


def declare(*, per_example: bool, needs: Need = "nothing") -> Callable[[Function], Function]:
    def remember(function: Function) -> Function:
        _TRAITS[id(function)] = Traits(per_example, needs)
        return function

    return remember


def traits_of(function: object) -> Traits | None:
    """What a shipped term has declared. None for a user's term."""
    return _TRAITS.get(id(function))


def read_output(outputs: Outputs, name: str) -> Array:
    """The array that a term's `output` option names, in float32 or wider."""
    if name not in outputs:
        raise KeyError(name)  # As `outputs[name]` does, so that the message names the term.
    return widen(named_output(outputs, name))


def gaze_target(batch: Batch) -> tuple[Float[Array, "b h w"], Bool[Array, " b"]]:
    """The gaze maps, and which examples have one. Absent maps become 0: a NaN masked later reaches the gradient."""
    assert batch.gaze is not None, "this term needs input.kind=image"
    keep = batch.valid & batch.has_gaze
    return jnp.where(per_example(keep, batch.gaze), batch.gaze, 0), keep

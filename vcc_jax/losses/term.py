"""What a loss term returns."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vcc_jax.data.batch import Batch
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


def gaze_target(batch: Batch) -> tuple[Float[Array, "b h w"], Bool[Array, " b"]]:
    """y_soft, and which examples have one. Absent maps become 0 here: a NaN masked later reaches the gradient."""
    assert batch.gaze is not None, "this term needs input.kind=image"
    keep = batch.valid & batch.has_gaze
    return jnp.where(per_example(keep, batch.gaze), batch.gaze, 0), keep

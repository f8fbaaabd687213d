"""The part of each image that a classifier may use, as the reader's gaze or the lesion's mask shows it."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vcc_jax.batches.batch import Batch
from vcc_jax.configuration.limits import one_of, whole
from vcc_jax.errors import UserError
from vcc_jax.ops.elementwise import per_example

Target = Annotated[str, one_of("gaze", "mask")]
Margin = Annotated[int, whole(0, 50)]  # In hundredths of the canvas's longer side.

MARGIN = 5
_GAIN = 4  # A pixel with a quarter of the peak's gaze belongs wholly to the region.


class Region(NamedTuple):
    weights: Float[Array, "b h w"]  # From 0 to 1. All 0 where it is not known.
    known: Bool[Array, " b"]
    inside: Bool[Array, "b h w"]  # The image, without its padding.

    @classmethod
    def of(cls, batch: Batch, target: str, margin: int) -> "Region":
        if batch.gaze is None or batch.inside is None:
            raise UserError("Guidance by a region works on whole images, so it needs input.kind=image.")
        if target == "mask":
            assert batch.mask is not None and batch.has_mask is not None
            weights, known = batch.mask.astype(batch.gaze.dtype), batch.has_mask
        else:
            weights, known = jnp.minimum(_GAIN * batch.gaze, 1), batch.has_gaze
        weights = jnp.where(per_example(batch.valid & known, weights), weights, 0)
        weights = _dilated(weights, round(margin * max(weights.shape[1:]) / 100))
        # An augmentation may have moved all of it out of view.
        return cls(weights, weights.any((1, 2)), batch.inside)


def _dilated(maps: Float[Array, "b h w"], reach: int) -> Float[Array, "b h w"]:
    side = 2 * reach + 1
    for window in ((1, side, 1), (1, 1, side)):
        maps = jax.lax.reduce_window(maps, -jnp.inf, jax.lax.max, window, (1, 1, 1), "SAME")
    return maps

"""Background swap (after Chang et al., CVPR 2021): all but an image's region comes from another image."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from vcc_jax.batches.batch import Batch
from vcc_jax.batches.regions import MARGIN, Margin, Region, Target
from vcc_jax.configuration.limits import Share
from vcc_jax.ops.elementwise import per_example, safe_divide, widen


def background_swap(
    batch: Batch, keys: PRNGKeyArray, *, chance: Share = 1.0, target: Target = "gaze", margin: Margin = MARGIN
) -> Batch:
    """An example whose region is unknown neither changes nor gives its background, which may hold a lesion."""
    region, image = Region.of(batch, target, margin), widen(batch.image)
    kept, takes_part = region.weights, region.known
    if target == "mask":
        # If only images with a lesion were changed, the seam would be the new shortcut.
        borrows = batch.valid & ~region.known & _lacks_finding(batch) & region.known.any()
        lent = region.weights[_nearest(region.known, direction=1)]
        kept, takes_part = jnp.where(per_example(borrows, kept), lent, kept), takes_part | borrows

    backgrounds, colours = _without_region(image, region)
    donors = _nearest(takes_part, direction=-1)
    is_alone = donors == jnp.arange(len(donors))
    background = jnp.where(per_example(is_alone, image), colours, backgrounds[donors])

    is_chosen = takes_part & (jax.vmap(jax.random.uniform)(keys) < chance)
    kept = jnp.where(per_example(is_chosen, kept) & region.inside, kept, 1)[..., None]
    return batch.replace(image=kept * image + (1 - kept) * background)


def _lacks_finding(batch: Batch) -> Bool[Array, " b"]:
    if batch.multi_label:
        return (batch.label == 0).all(-1)
    assert batch.summary is not None and batch.summary.negative is not None
    classes = batch.label.argmax(-1) if batch.label.ndim == 2 else jnp.round(batch.label).astype(int)
    return jnp.asarray(batch.summary.negative)[classes] > 0


def _nearest(eligible: Bool[Array, " b"], direction: int) -> Int[Array, " b"]:
    """For each row, the next eligible one, going round the batch. A row is its own last resort."""
    size = len(eligible)
    rows = jnp.arange(size)
    steps = (direction * (rows - rows[:, None]) - 1) % size
    return jnp.where(eligible, steps, size).argmin(1)


def _without_region(
    image: Float[Array, "b h w 3"], region: Region
) -> tuple[Float[Array, "b h w 3"], Float[Array, "b 1 1 3"]]:
    """Each image with its region and its padding filled with the mean colour of the rest, and that colour."""
    rest = ((1 - region.weights) * region.inside)[..., None]
    colours = safe_divide((rest * image).sum((1, 2), keepdims=True), rest.sum((1, 2), keepdims=True))
    return rest * image + (1 - rest) * colours, colours

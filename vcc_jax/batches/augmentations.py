"""From `config.augment` to the functions that change a training batch, in their order."""

import dataclasses
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from vcc_jax.batches.augment import basic_changes, flip_vertical
from vcc_jax.batches.background_swap import background_swap
from vcc_jax.batches.batch import Batch
from vcc_jax.batches.hooks import Hook
from vcc_jax.configuration.groups import keys_of
from vcc_jax.configuration.schema import AugmentationConfig, AugmentConfig, BasicChanges
from vcc_jax.errors import UserError, choose

AUGMENTATIONS: dict[str, Callable[..., Batch]] = {
    "background_swap": background_swap,
    "flip_vertical": flip_vertical,
}


def keys_named(keys: PRNGKeyArray, name: str) -> PRNGKeyArray:
    """The examples' keys, made distinct for one hook, so that adding another changes none of its draws."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, jnp.uint32(zlib.crc32(name.encode())))


@dataclasses.dataclass(frozen=True)
class BoundAugmentation(Hook):
    normalised: bool  # If not, it sees pixels from 0 to 1.

    def __call__(self, batch: Batch, keys: PRNGKeyArray) -> Batch:
        own_keys = keys if self.function is basic_changes else keys_named(keys, self.name)
        changed = self.call(batch, own_keys)
        if not isinstance(changed, Batch):
            raise self.mistake(
                f"must return the batch, as batch.replace(...) does, not {type(changed).__name__}."
            )
        if changed.image.shape != batch.image.shape:
            raise self.mistake(
                f"changes the image's shape from {batch.image.shape} to {changed.image.shape}."
            )
        for path, array in jax.tree.leaves_with_path(changed.replace(summary=None)):
            if jnp.shape(array)[:1] != batch.valid.shape:
                raise self.mistake(
                    f"must keep one row for each of the {len(batch.valid)} examples, but "
                    f"batch{jax.tree_util.keystr(path)} has the shape {jnp.shape(array)}."
                )
        return changed.replace(image=changed.image.astype(batch.image.dtype))


def resolve_augmentation(function: object) -> Callable[..., Batch]:
    if isinstance(function, str):
        return choose(AUGMENTATIONS, function, "augmentation")
    if not callable(function):
        raise UserError(f"An augmentation must be a function or the name of a shipped one, not {function!r}.")
    return function


def _bind(name: str, entry: AugmentationConfig) -> BoundAugmentation:
    function = resolve_augmentation(entry.function)
    bound = BoundAugmentation(
        f"augment.{name}", function, entry.options, entry.static, entry.per_example, entry.normalised
    )
    bound.check("batch, keys", keys_of(AugmentationConfig))
    return bound


def _basic_entries(config: AugmentConfig) -> dict[str, AugmentationConfig]:
    """The entries that the basic keys stand for."""
    if not config.probability:
        return {}
    options = {name: getattr(config, name) for name in keys_of(BasicChanges)}
    # With fixed amounts, the compiler drops the changes that are switched off.
    entries = {
        "basic": AugmentationConfig(
            basic_changes, per_example=True, normalised=False, static=tuple(options), options=options
        )
    }
    if config.flip_vertical:
        entries["flip_vertical"] = AugmentationConfig(
            flip_vertical,
            per_example=True,
            normalised=False,
            options={"probability": float(config.probability)},
        )
    return entries


def bind_augmentations(config: AugmentConfig) -> tuple[BoundAugmentation, ...]:
    if "basic" in config.further:
        raise UserError("augment.basic stands for the basic changes. Give yours another name.")
    return tuple(_bind(name, entry) for name, entry in {**_basic_entries(config), **config.further}.items())

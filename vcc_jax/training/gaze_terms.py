"""Refuses to train as if guided by gaze or masks, when training has none."""

from collections.abc import Mapping
from dataclasses import replace

from vcc_jax.batches.augment import AUGMENTATIONS, background_swap, resolve_augmentation
from vcc_jax.configuration.schema import Config
from vcc_jax.errors import UserError
from vcc_jax.losses.registry import resolve
from vcc_jax.losses.term import Need, traits_of
from vcc_jax.runtime.method import Method
from vcc_jax.training.checks import plan_without_data
from vcc_jax.training.observed_needs import Supply, need_of_augmentation, need_of_term
from vcc_jax.training.step import StageStep

_ROWS = 8


def _small_step(config: Config, method: Method, term: str | None = None) -> StageStep:
    """Of the first stage that has the term. One small batch will do, however large training's are."""
    size = min(config.train.microbatch_size or config.train.batch_size, max(_ROWS, method.model.classes))
    plan = plan_without_data(
        replace(config, train=replace(config.train, batch_size=size, microbatch_size=None, norm_group=None))
    )
    return StageStep.for_tracing(
        method, plan, next(one for one in plan.stages() if term in (None, *one.terms))
    )


def _if_unmet(declared: Need, options: Mapping[str, object], supply: Supply) -> Need:
    """A shipped hook that takes gaze takes masks instead if its option `target` says so."""
    need = "masks" if options.get("target") == "mask" else declared
    return need if need != "nothing" and not getattr(supply, need) else "nothing"


def _need_of_term(name: str, config: Config, method: Method, supply: Supply) -> Need:
    entry = config.loss[name]
    if traits := traits_of(resolve(entry.function)):
        return _if_unmet(traits.needs, entry.options, supply)
    return need_of_term(_small_step(config, method, name), name, supply)


def _need_of_augmentation(name: str, config: Config, method: Method, supply: Supply) -> Need:
    entry = config.augment.further[name]
    function = resolve_augmentation(entry.function)
    if function is background_swap and entry.options.get("chance") != 0:
        return _if_unmet("gaze", entry.options, supply)
    if function in AUGMENTATIONS.values():
        return "nothing"
    return need_of_augmentation(_small_step(config, method), name, supply)


def _unmet_needs(config: Config, method: Method, supply: Supply) -> dict[str, Need]:
    """By the key of each term, augmentation and model field."""
    with method.numerics():
        terms = [name for name, entry in config.loss.items() if entry.weight]
        needs = {f"loss.{name}": _need_of_term(name, config, method, supply) for name in terms}
        for name in config.augment.further:
            needs[f"augment.{name}"] = _need_of_augmentation(name, config, method, supply)
    if not supply.gaze:
        needs |= {f"model.{field}": "gaze" for field in method.model.gaze_guided_fields()}
    return needs


def _subject_and_switches(keys: list[str]) -> tuple[str, str]:
    endings = {"loss": ".weight=0", "augment": "=None", "model": "=0"}
    subject = f"{', '.join(keys)} {'needs' if len(keys) == 1 else 'need'}"
    return subject, " ".join(key + endings[key.partition(".")[0]] for key in keys)


def require_gaze_for_terms(
    config: Config, method: Method, *, has_gaze: bool, has_fixations: bool, has_masks: bool = False
) -> None:
    """The last three say whether any training case has them."""
    is_hidden = config.train.gaze_share == 0  # That control takes gaze away on purpose.
    supply = Supply(has_gaze or is_hidden, has_fixations or is_hidden, has_masks)
    if all(supply):
        return
    needs = _unmet_needs(config, method, supply)
    if keys := [key for key, need in needs.items() if need == "masks"]:
        subject, switches = _subject_and_switches(keys)
        raise UserError(
            f"{subject} masks, but no training case has one. Add masks to the data, or train with {switches}"
        )
    if not (keys := [key for key, need in needs.items() if need != "nothing"]):
        return
    subject, switches = _subject_and_switches(keys)
    if has_gaze:
        raise UserError(
            f"{subject} fixations, and training has only heat maps. Give fixations, or train with {switches}"
        )
    cause = " that train.gaze_share keeps" if config.train.gaze_share < 1 else ""
    masks = " train.gaze=mask puts the masks in its place." if has_masks else ""
    raise UserError(
        f"{subject} gaze, but no training case has gaze{cause}.{masks} "
        f"Add gaze to the data, or train without it: {switches}"
    )

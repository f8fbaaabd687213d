"""From an entry of `config.loss` to a function of outputs and batch."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.configuration.groups import read_group
from vcc_jax.configuration.limits import check_options
from vcc_jax.configuration.schema import TermConfig
from vcc_jax.errors import UserError, choose
from vcc_jax.losses.term import Term, traits_of

# Each name is a function of that module in this package.
TERMS = {
    **dict.fromkeys(
        ["cross_entropy", "smoothed_cross_entropy", "weighted_cross_entropy", "focal"], "classification"
    ),
    **dict.fromkeys(["gaze_mse", "gaze_dice", "gaze_kl", "gaze_cc", "gaze_nss"], "attention"),
    **dict.fromkeys(["alignment", "alignment_kl"], "alignment"),
    **dict.fromkeys(
        ["map_consistency", "map_l1", "map_sigmoid_mse", "uncertain_cross_entropy"], "class_maps"
    ),
    **dict.fromkeys(["saliency_bce", "saliency_adversarial"], "saliency"),
    **dict.fromkeys(["saliency_kl_cc_nss", "saliency_likelihood"], "saliency"),
    **dict.fromkeys(["gaze_diffusivity", "gaze_location", "gaze_time"], "gaze_tasks"),
    **dict.fromkeys(["each_head", "contrastive", "domain_cross_entropy"], "bags"),
    **dict.fromkeys(["instance_clustering", "one_against_rest", "attended_cross_entropy"], "bags"),
}
_NOT_OPTIONS = ("function", "weight", "schedule", "per_example")


@dataclasses.dataclass(frozen=True)
class BoundTerm:
    """A term with its options."""

    name: str
    function: Callable[..., Term]
    options: tuple[tuple[str, Any], ...]
    per_example: bool  # If not, it must see the whole batch.

    def __call__(self, outputs: Outputs, batch: Batch) -> Term:
        try:
            term = self.function(outputs, batch, **dict(self.options))
        except KeyError as error:
            raise UserError(
                f"loss.{self.name} asks for {error}. The model's outputs are {', '.join(outputs)}; the batch's "
                f"columns (input.columns) are {', '.join(batch.columns) or 'none'}. loss.{self.name}=None removes it."
            ) from error
        if not isinstance(term, Term) or any(getattr(part, "shape", ()) for part in term):
            raise UserError(
                f"loss.{self.name} must return Term(total, count), two scalars: see Term.mean_of."
            )
        return term


def resolve(function: str | Callable[..., Term]) -> Callable[..., Term]:
    if isinstance(function, str):
        return pkgutil.resolve_name(f"vcc_jax.losses.{choose(TERMS, function, 'loss function')}:{function}")
    return function


def options_of(function: str | Callable[..., Term]) -> dict[str, Any] | None:
    """A term's options, each with its default or else None. None if it takes any option."""
    function = resolve(function)
    if not callable(function):
        raise UserError(f"A loss term must be a function or the name of a shipped one, not {function!r}.")
    parameters = list(inspect.signature(function).parameters.values())[2:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {each.name: None if each.default is each.empty else each.default for each in parameters}


def shipped_terms_taking(option: str) -> list[str]:
    return [name for name in TERMS if option in (options_of(name) or ())]


def _is_per_example(function: object) -> bool:
    traits = traits_of(function)
    return traits is not None and traits.per_example


def bind_term(name: str, entry: TermConfig | Mapping[str, Any]) -> BoundTerm:
    if not isinstance(entry, TermConfig):
        entry = read_group(TermConfig, dict(entry))
    function = resolve(entry.function)
    known = options_of(function)
    if known is not None:
        check_options(f"loss.{name}.", entry.options, known)
    per_example = entry.per_example
    if per_example is None:
        # A shipped term that is handed a function of the user's, as `each_head` can be, cannot vouch for it.
        per_example = all(map(_is_per_example, [function, *filter(callable, entry.options.values())]))
    return BoundTerm(name, function, tuple(sorted(entry.options.items())), per_example)

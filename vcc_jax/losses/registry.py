"""From an entry of `config.loss` to a function of outputs and batch."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Mapping

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.configuration.groups import keys_of, read_group
from vcc_jax.configuration.limits import Option, check_options
from vcc_jax.configuration.schema import TermConfig
from vcc_jax.errors import UserError, choose
from vcc_jax.losses.term import Term, traits_of

_FUNCTIONS_OF_MODULE = {
    "classification": ["cross_entropy", "smoothed_cross_entropy", "weighted_cross_entropy", "focal"],
    "attention": ["gaze_mse", "gaze_dice", "gaze_kl", "gaze_cc", "gaze_nss"],
    "alignment": ["alignment", "alignment_kl"],
    "class_maps": ["map_consistency", "map_l1", "map_sigmoid_mse", "uncertain_cross_entropy"],
    "saliency": ["saliency_bce", "saliency_adversarial", "saliency_kl_cc_nss", "saliency_likelihood"],
    "gaze_tasks": ["gaze_diffusivity", "gaze_location", "gaze_time"],
    "bags": [
        "each_head",
        "contrastive",
        "domain_cross_entropy",
        "instance_clustering",
        "one_against_rest",
        "attended_cross_entropy",
    ],
}
# Each shipped term's name, and its module in this package.
TERMS = {name: module for module, names in _FUNCTIONS_OF_MODULE.items() for name in names}


@dataclasses.dataclass(frozen=True)
class BoundTerm:
    """A term with its options."""

    name: str
    function: Callable[..., Term]
    options: tuple[tuple[str, object], ...]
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


def resolve(function: object) -> Callable[..., Term]:
    if isinstance(function, str):
        return pkgutil.resolve_name(f"vcc_jax.losses.{choose(TERMS, function, 'loss function')}:{function}")
    if not callable(function):
        raise UserError(f"A loss term must be a function or the name of a shipped one, not {function!r}.")
    return function


def options_of(function: str | Callable[..., object]) -> dict[str, Option] | None:
    """A term's parameters after `outputs` and `batch`. None if it takes any option."""
    parameters = list(inspect.signature(resolve(function)).parameters.values())[2:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {
        each.name: Option(None if each.default is each.empty else each.default, each.annotation)
        for each in parameters
    }


def _is_per_example(function: object) -> bool:
    traits = traits_of(function)
    return traits is not None and traits.per_example


def bind_term(name: str, entry: TermConfig | Mapping[str, object]) -> BoundTerm:
    """`entry` is one of a config's terms, or what `vcc_jax.term` returns."""
    if not isinstance(entry, TermConfig):
        entry = read_group(TermConfig, dict(entry))
    function = resolve(entry.function)
    known = options_of(function)
    if known is not None:
        annotations = {option: declared.annotation for option, declared in known.items()}
        check_options(f"loss.{name}.", entry.options, annotations | dict.fromkeys(keys_of(TermConfig)))
    per_example = entry.per_example
    if per_example is None:
        # A shipped term that is handed a function of the user's, as `each_head` can be, cannot vouch for it.
        per_example = all(map(_is_per_example, [function, *filter(callable, entry.options.values())]))
    return BoundTerm(name, function, tuple(sorted(entry.options.items())), per_example)

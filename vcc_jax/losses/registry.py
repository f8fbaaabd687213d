"""From an entry of `config.loss` to a function of outputs and batch."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.batches.hooks import Hook, declared_options, parameters_of
from vcc_jax.configuration.groups import keys_of, read_group
from vcc_jax.configuration.limits import Option
from vcc_jax.configuration.schema import TermConfig
from vcc_jax.errors import UserError, choose
from vcc_jax.losses.term import Term, traits_of

_FUNCTIONS_OF_MODULE = {
    "classification": ["cross_entropy", "smoothed_cross_entropy", "weighted_cross_entropy", "focal"],
    "attention": ["gaze_mse", "gaze_dice", "gaze_kl", "gaze_cc", "gaze_nss"],
    "alignment": ["alignment", "alignment_kl"],
    "class_maps": ["map_consistency", "map_l1", "map_sigmoid_mse", "uncertain_cross_entropy"],
    "local_scores": ["gazed_evidence"],
    "regions": ["actdiff", "input_gradient", "energy"],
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


# A term that has a parameter of one of these names is given it, unless the config sets an option of that name.
SUPPLIED = ("model", "keys", "params")


@dataclasses.dataclass(frozen=True)
class BoundTerm(Hook):
    asks_for: tuple[str, ...]  # Of `SUPPLIED`.

    def __call__(self, outputs: Outputs, batch: Batch, supplies: Mapping[str, object] | None = None) -> Term:
        supplied = {name: value for name, value in (supplies or {}).items() if name in self.asks_for}
        try:
            term = self.call(
                outputs, batch, supplied=supplied, known_keys=_what_there_is(outputs, batch, self.key)
            )
        except KeyError as error:
            raise UserError(
                f"{self.key} asks for {error}. {_what_there_is(outputs, batch, self.key)}"
            ) from error
        if not isinstance(term, Term) or any(getattr(part, "shape", ()) for part in term):
            raise self.mistake("must return Term(total, count), two scalars: see Term.mean_of.")
        return term


def _what_there_is(outputs: Outputs, batch: Batch, key: str) -> str:
    return (
        f"The model's outputs are {', '.join(outputs)}; the batch's columns (input.columns) are "
        f"{', '.join(batch.columns) or 'none'}. {key}=None removes it."
    )


def resolve(function: object) -> Callable[..., Term]:
    if isinstance(function, str):
        return pkgutil.resolve_name(f"vcc_jax.losses.{choose(TERMS, function, 'loss function')}:{function}")
    if not callable(function):
        raise UserError(f"A loss term must be a function or the name of a shipped one, not {function!r}.")
    return function


def options_of(function: str | Callable[..., object]) -> dict[str, Option] | None:
    """A term's parameters that the config can set. None if it takes any option."""
    return declared_options(resolve(function), SUPPLIED)


def _is_per_example(function: object) -> bool:
    traits = traits_of(function)
    return traits is not None and traits.per_example


def bind_term(name: str, entry: TermConfig | Mapping[str, object]) -> BoundTerm:
    """`entry` is one of a config's terms, or what `vcc_jax.term` returns."""
    if not isinstance(entry, TermConfig):
        entry = read_group(TermConfig, dict(entry))
    function = resolve(entry.function)
    per_example = entry.per_example
    if per_example is None:
        # A shipped term that is handed a function of the user's, as `each_head` can be, cannot vouch for it.
        per_example = all(map(_is_per_example, [function, *filter(callable, entry.options.values())]))
    bound_already = function.keywords if isinstance(function, functools.partial) else {}
    named = {parameter.name for parameter in parameters_of(function)} - {*entry.options, *bound_already}
    asks_for = tuple(name for name in SUPPLIED if name in named)
    options = dict(sorted(entry.options.items()))
    bound = BoundTerm(f"loss.{name}", function, options, entry.static, per_example, asks_for)
    bound.check("outputs, batch", keys_of(TermConfig), asks_for)
    return bound

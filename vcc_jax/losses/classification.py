"""Terms on class logits. `output` names the logits.

Each takes soft labels too. Of findings, each is the mean of its two-class form over all known labels.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.errors import UserError
from vcc_jax.losses.labels import Targets
from vcc_jax.losses.term import Term, declare, read_output
from vcc_jax.ops.elementwise import safe_divide


@declare(per_example=True)
def cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", class_weights: tuple[float, ...] | None = None
) -> Term:
    """By default all classes weigh the same."""
    if class_weights is not None:
        return weighted_cross_entropy(outputs, batch, output=output, class_weights=class_weights)
    asked = Targets.of(read_output(outputs, output), batch)
    return Term.mean_of(asked.of_truth(-asked.log_probabilities), asked.keep)


@declare(per_example=True)
def smoothed_cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", smoothing: float = 0.1
) -> Term:
    """A share `smoothing` of the target is spread over all classes."""
    asked = Targets.of(read_output(outputs, output), batch)
    surprise = -asked.log_probabilities
    smoothed = (1 - smoothing) * asked.of_truth(surprise) + smoothing * surprise.mean(-1)
    return Term.mean_of(smoothed, asked.keep)


def _answer_weights(
    batch: Batch, given: tuple[float, ...] | None, classes: int
) -> Float[Array, "*findings answers"]:
    if given is None:
        summary = batch.required_summary()
        counts = jnp.asarray(summary.class_counts)
        if batch.multi_label:
            assert summary.absent_counts is not None
            counts = jnp.stack([summary.absent_counts, counts], -1)
        return safe_divide(1, counts)
    is_text = any(isinstance(weight, str) for weight in jax.tree.leaves(given))
    if is_text or (weights := jnp.asarray(given)).shape != (classes,):
        raise UserError(f"class_weights needs {classes} numbers, one for each class.")
    return jnp.stack([jnp.ones_like(weights), weights], -1) if batch.multi_label else weights


@declare(per_example=True)
def weighted_cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", class_weights: tuple[float, ...] | None = None
) -> Term:
    """A weighted mean. By default a class weighs the inverse of its count in the training split.

    So do a finding's presence and its absence. Given weights are those of presence, beside 1 for absence.
    """
    logits = read_output(outputs, output)
    asked = Targets.of(logits, batch)
    weights = _answer_weights(batch, class_weights, logits.shape[-1]).astype(logits.dtype)
    surprise = asked.of_truth(-weights * asked.log_probabilities)
    return Term(surprise.sum(where=asked.keep), asked.of_truth(weights).sum(where=asked.keep))


@declare(per_example=True)
def focal(outputs: Outputs, batch: Batch, *, output: str = "logits", gamma: float = 2.0) -> Term:
    """Cross-entropy times (1 - p) ** gamma (Lin et al., ICCV 2017)."""
    asked = Targets.of(read_output(outputs, output), batch)
    # The floor keeps the gradient finite at p = 1 when gamma < 1.
    doubt = jnp.maximum(-jnp.expm1(asked.log_probabilities), 1e-12)
    return Term.mean_of(asked.of_truth(-(doubt**gamma) * asked.log_probabilities), asked.keep)

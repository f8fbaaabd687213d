"""Terms on class logits. `output` names the logits."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Batch, Outputs
from vcc_jax.errors import UserError
from vcc_jax.losses.term import Term, declare, read_output
from vcc_jax.ops.elementwise import safe_divide


def _true_class(values: Float[Array, "b classes"], batch: Batch) -> Float[Array, " b"]:
    return jnp.take_along_axis(values, batch.label[:, None], -1)[:, 0]


@declare(per_example=True)
def cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", class_weights: tuple[float, ...] | None = None
) -> Term:
    """By default all classes weigh the same."""
    if class_weights is not None:
        return weighted_cross_entropy(outputs, batch, output=output, class_weights=class_weights)
    return smoothed_cross_entropy(outputs, batch, output=output, smoothing=0.0)


@declare(per_example=True)
def smoothed_cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", smoothing: float = 0.1
) -> Term:
    """A share `smoothing` of the target is spread over all classes."""
    surprise = -jax.nn.log_softmax(read_output(outputs, output))
    return Term.mean_of(
        (1 - smoothing) * _true_class(surprise, batch) + smoothing * surprise.mean(-1), batch.valid
    )


@declare(per_example=True)
def weighted_cross_entropy(
    outputs: Outputs, batch: Batch, *, output: str = "logits", class_weights: tuple[float, ...] | None = None
) -> Term:
    """A weighted mean. By default a class weighs the inverse of its count in the training split."""
    logits = read_output(outputs, output)
    classes = logits.shape[-1]
    surprise = _true_class(-jax.nn.log_softmax(logits), batch)
    if class_weights is None:
        assert batch.summary is not None
        weights = safe_divide(1, jnp.asarray(batch.summary.class_counts))
    elif np.shape(class_weights) != (classes,) or np.asarray(class_weights).dtype.kind not in "iuf":
        raise UserError(f"class_weights needs {classes} numbers, one for each class.")
    else:
        weights = jnp.asarray(class_weights)
    weights = jnp.where(batch.valid, weights[batch.label], 0).astype(surprise.dtype)
    return Term(jnp.sum(weights * surprise, where=batch.valid), weights.sum())


@declare(per_example=True)
def focal(outputs: Outputs, batch: Batch, *, output: str = "logits", gamma: float = 2.0) -> Term:
    """Cross-entropy times (1 - p) ** gamma (Lin et al., ICCV 2017)."""
    log_p = _true_class(jax.nn.log_softmax(read_output(outputs, output)), batch)
    # The floor keeps the gradient finite at p = 1 when gamma < 1.
    doubt = jnp.maximum(-jnp.expm1(log_p), 1e-12)
    return Term.mean_of(-(doubt**gamma) * log_p, batch.valid)

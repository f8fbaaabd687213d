"""Grad-CAM (Selvaraju et al., ICCV 2017), for any model that marks a feature map with `Context.tap`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vcc_jax.batches.batch import Outputs, Summary
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.layers.context import Context
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.forward import BAG_FIELDS, SMALL_OUTPUTS
from vcc_jax.runtime.method import Method, Variables

GRAD_CAM_OUTPUTS = (*SMALL_OUTPUTS, *BAG_FIELDS, "grad_cam")
# The last map of the usual networks at 224 px. A small image's last map has too few cells to show a place.
MIN_CELLS = 7 * 7


def explained_map(outputs: Outputs) -> Float[Array, "b h w c"] | None:
    """The last feature map with enough cells, else the finest."""
    if "features" not in outputs or outputs["features"].ndim != 4:
        return None
    maps = [*outputs.get("stages", ()), outputs["features"]]
    fine = [one for one in maps if one.shape[1] * one.shape[2] >= MIN_CELLS]
    return fine[-1] if fine else maps[0]


def grad_cam(
    method: Method, variables: Variables, examples: DeviceExamples, summary: Summary | None
) -> Outputs:
    """The model's outputs, with "grad_cam" for the logit of each example's "target" if it has a feature map."""
    targets = examples["target"]
    predict = functools.partial(method.predict, variables, examples, summary)
    like = None if "windows" in examples else explained_map(jax.eval_shape(predict))
    if like is None:
        return predict()

    def score(probe: Float[Array, "b h w c"]) -> tuple[Float[Array, ""], Outputs]:
        outputs = predict(Context(probe=probe))
        # Examples do not mix in prediction mode, so the sum's gradient holds each one's own.
        return jnp.take_along_axis(widen(outputs["logits"]), targets[:, None], 1).sum(), outputs

    gradient, outputs = jax.grad(score, has_aux=True)(jnp.zeros(like.shape, method.wide_dtype))
    features = explained_map(outputs)
    assert features is not None
    weighted = gradient.mean((1, 2), keepdims=True) * widen(features)
    return outputs | {"grad_cam": jax.nn.relu(weighted.sum(-1))}

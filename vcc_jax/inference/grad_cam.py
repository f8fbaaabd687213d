"""Grad-CAM (Selvaraju et al., ICCV 2017), for any model that marks a feature map with `Context.tap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vcc_jax.batches.batch import Outputs, Summary
from vcc_jax.batches.inputs import Arrays
from vcc_jax.layers.context import Context
from vcc_jax.ops.elementwise import widen
from vcc_jax.runtime.devices import AXIS, Devices
from vcc_jax.runtime.forward import SMALL_OUTPUTS, Forward
from vcc_jax.runtime.method import Method, Variables

PREDICTED = -1  # As a target: the class that the model finds most probable.
# The last map of the usual networks at 224 px. A small image's last map has too few cells to show a place.
MIN_CELLS = 7 * 7


def _maps(outputs: Outputs) -> list[Any]:
    if "features" not in outputs or outputs["features"].ndim != 4:
        return []
    return [*outputs.get("stages", ()), outputs["features"]]


def has_feature_map(method: Method, variables: Variables, summary: Summary | None) -> bool:
    """Found without compiling. A bag's patches have maps of their own, but the photograph has none."""
    examples = method.blank_examples(1)
    with method.numerics():
        return "windows" not in examples and bool(
            _maps(jax.eval_shape(method.predict, variables, examples, method.cast(summary)))
        )


def grad_cam(
    method: Method,
    variables: Variables,
    examples: Arrays,
    summary: Summary | None,
    targets: Int[Array, " b"],
) -> Outputs:
    """The model's outputs, with "grad_cam" (b h w) for each target's logit if it has a feature map."""
    predict = functools.partial(method.predict, variables, examples, summary)
    maps = [] if "windows" in examples else _maps(jax.eval_shape(predict))
    if not maps:
        return predict()
    fine = [place for place, like in enumerate(maps) if like.shape[1] * like.shape[2] >= MIN_CELLS]
    chosen = max(fine, default=0)

    def score(probe: Float[Array, "b h w c"]) -> tuple[Float[Array, ""], Outputs]:
        outputs = predict(Context(probe=probe))
        classes = jnp.where(targets == PREDICTED, outputs["probabilities"].argmax(-1), targets)
        # Examples do not mix in prediction mode, so the sum's gradient holds each one's own.
        return jnp.take_along_axis(widen(outputs["logits"]), classes[:, None], 1).sum(), outputs

    gradient, outputs = jax.grad(score, has_aux=True)(jnp.zeros(maps[chosen].shape, method.wide_dtype))
    weighted = gradient.mean((1, 2), keepdims=True) * widen(_maps(outputs)[chosen])
    return outputs | {"grad_cam": jax.nn.relu(weighted.sum(-1))}


@functools.lru_cache(maxsize=8)
def _compiled(method: Method, devices: Devices, names: tuple[str, ...]) -> Any:
    def explain(variables: Variables, examples: Arrays, extras: dict[str, Any]) -> dict[str, Any]:
        own = method.with_model(**extras["model"])
        outputs = examples | grad_cam(own, variables, examples, extras["summary"], examples["target"])
        kept = {name: outputs[name] for name in names if name in outputs}
        return jax.lax.all_gather(kept, AXIS, tiled=True) if len(devices.all) > 1 else kept

    return devices.pmap(explain)


class GradCamForward(Forward):
    """Also gives "grad_cam", for the class that each example names as its "target"."""

    names: tuple[str, ...] = (*SMALL_OUTPUTS, "windows", "patch_valid", "grad_cam")

    def __init__(self, method: Method, devices: Devices, summary: Summary | None) -> None:
        super().__init__(method, devices, summary)
        self.function = _compiled(method.split_traced()[0], devices, self.names)

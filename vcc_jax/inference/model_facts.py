"""What tracing a model tells without compiling it: where its maps' cells look, and what a pass costs."""

import dataclasses
import functools
import math

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, UInt16

from vcc_jax.batches.batch import Summary
from vcc_jax.batches.examples import DeviceExamples
from vcc_jax.inference.cells import Extent
from vcc_jax.inference.grad_cam import explained_map
from vcc_jax.inference.receptive_fields import extents_of
from vcc_jax.ops.platform import tracing_for
from vcc_jax.runtime.method import Method, Variables


@dataclasses.dataclass(frozen=True)
class ModelFacts:
    grad_cam: Extent | None  # Of the feature map that Grad-CAM explains, if there is one.
    graphs: list[Extent]  # Of each graph block's nodes.
    multiplications: int  # In the convolutions and matrix products for one example.


@functools.partial(jax.jit, static_argnums=0)  # For its cache of traces.
def _maps(
    method: Method,
    image: UInt16[Array, "1 h w 3"] | None,
    examples: DeviceExamples,
    variables: Variables,
    summary: Summary | None,
) -> tuple[Array | None, list[Array]]:
    if image is None:  # A bag's patches have maps of their own, but the photograph has none.
        method.predict(variables, examples, summary)
        return None, []
    outputs = method.predict(variables, examples | {"image": image}, summary)
    return explained_map(outputs), [graph.nodes for graph in outputs.get("graphs", ())]


def _own_multiplications(equation: JaxprEqn) -> int:
    name, given = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    second, output = equation.invars[1].aval, equation.outvars[0].aval
    assert isinstance(second, jax.core.ShapedArray) and isinstance(output, jax.core.ShapedArray)
    if name == "dot_general":
        (_, summed), _ = given["dimension_numbers"]
    else:
        summed = given["dimension_numbers"].rhs_spec[1:]
    return output.size * math.prod(second.shape[axis] for axis in summed)


def count_multiplications(jaxpr: Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        inner = sum(map(count_multiplications, jaxprs_in_params(equation.params)))
        total += _own_multiplications(equation) + repeats * inner
    return total


def facts_of(method: Method, variables: Variables, summary: Summary | None) -> ModelFacts:
    examples = method.blank_examples(1)
    # Accelerators get XLA's own operations, whose windows can be read.
    with method.numerics(), tracing_for("gpu"):
        traced = _maps.trace(method, examples.get("image"), examples, variables, method.cast(summary))
    jaxpr = traced.jaxpr.jaxpr
    extents = extents_of(jaxpr) if jaxpr.outvars else []
    grad_cam, graphs = jax.tree.unflatten(jax.tree.structure(traced.out_info), extents)
    return ModelFacts(grad_cam, graphs, count_multiplications(jaxpr))

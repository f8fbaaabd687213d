"""The CPU's kernels are imported only where they run. Each case needs a process that has not imported them."""

import os
import subprocess
import sys

import pytest

# Traces the gradient of every layer that has a CPU kernel, and lists what that imported.
TRACE = """
import sys
import jax, jax.numpy as jnp
from vcc_jax.layers.context import Context
from vcc_jax.models.backbones.vig import PyramidViG
from vcc_jax.ops.platform import tracing_for

def gradient(image):
    def total(image):
        (stages, _), _ = PyramidViG("pico").init_with_output(jax.random.key(0), image, Context(train=True))
        return stages[-1].sum()
    return jax.grad(total)(image)

for platform in sys.argv[1:]:
    with tracing_for(platform):
        jax.eval_shape(gradient, jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.float32))
    print(platform, "vcc_jax.ops.cpu" in sys.modules)
"""


def run(code, *arguments, kernels):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=os.environ | {"VCC_KERNELS": kernels}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("kernels", "imported"), [("", {"cuda": False, "tpu": False, "cpu": True}), ("plain", {"cpu": False})]
)
def test_only_a_cpu_that_wants_them_imports_the_cpu_kernels(kernels, imported):
    # With every module that a command which runs a model loads.
    entry_points = "import vcc_jax; vcc_jax.train, vcc_jax.load, vcc_jax.export, vcc_jax.bench"
    result = run(entry_points + TRACE, *imported, kernels=kernels)
    assert result.stdout.splitlines() == [f"{name} {flag}" for name, flag in imported.items()], result.stderr


def test_a_mistyped_switch_is_refused():
    result = run("from vcc_jax.ops.platform import uses_cpu_kernels; uses_cpu_kernels()", kernels="plane")
    assert "UserError" in result.stderr and "VCC_KERNELS" in result.stderr.splitlines()[-1]

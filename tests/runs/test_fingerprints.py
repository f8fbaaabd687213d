"""Fingerprints of code as a script or notebook defines it."""

import importlib
import os
import subprocess
import sys

import pytest

from vcc_jax.runs.fingerprints import fingerprint

IMPORTS = "import dataclasses, functools, flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax\n"
# Each defines `f`, in which a number takes the place of N.
SCRIPTS = {
    "partial": "def g(x, act, k): return act(x) * k\nf = functools.partial(g, act=lambda x: x, k=[N])",
    "list": "def make(k): return lambda x: x * k[0]\nf = make([N])",
    "dict and set": "def make(k): return lambda x: k\nf = make({'a': {'x', 'y', 'z', N}})",
    "long array": "def make(k): return lambda x: x * k\nk = np.zeros(5000); k[2500] = N; f = make(k)",
    "jax array": "def g(x, k=jnp.float32(N), key=jax.random.key(0), act=jax.nn.relu): return k\nf = g",
    "object": "class K:\n def __call__(self, x): return self.k\nf = K(); f.k = np.array([N]); f.me = f",
    "method": "@dataclasses.dataclass\nclass K:\n k: list\n def g(self): return self.k\nf = K([N]).g",
    "global": "K = [N]\ndef helper(): return K\ndef f(x): return helper()",
    "jit": "f = jax.jit(lambda x: x * N)",
    "vmap": "f = jax.vmap(lambda x: x * N)",
    "schedule": "f = optax.linear_schedule(0, N, 10)",
    "module": "class f(nn.Module):\n w: int = 1\n @nn.compact\n def __call__(self, x): return x * N",
    "field": "class f(nn.Module):\n w: int = N",
    "instance": "class K(nn.Module):\n w: int\nf = K(N)",
}


def digest(name, number, before=""):
    cells = {"__name__": "__main__"}
    exec(IMPORTS + before + SCRIPTS[name].replace("N", str(number)), cells)
    return fingerprint(cells["f"])


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_bound_value_counts_and_the_rest_of_the_script_does_not(name):
    assert digest(name, 1) == digest(name, 1, "# A comment.\nepochs = 9\n") != digest(name, 2)


def test_another_process_gets_the_same():
    found = subprocess.check_output(
        [sys.executable, __file__], text=True, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    assert dict(zip(SCRIPTS, found.split(), strict=True)) == {name: digest(name, 1) for name in SCRIPTS}


def test_a_change_in_an_installed_file_counts(tmp_path, monkeypatch):
    file = tmp_path / "site-packages" / "installed_term.py"
    file.parent.mkdir()
    file.write_text("def term(): return 1")
    monkeypatch.syspath_prepend(file.parent)
    term = importlib.import_module("installed_term").term
    before = fingerprint(term)
    file.write_text("def term(): return 2")
    assert fingerprint(term) != before


if __name__ == "__main__":
    print(*(digest(name, 1) for name in SCRIPTS))

import os
import subprocess
import sys

from vcc_jax.runtime.compilation import reusing_traces, traced_once
from vcc_jax.runtime.compilation_cache import trim_cache

SCRIPT = """
from pathlib import Path
import jax, numpy as np
from vcc_jax.runtime.compilation_cache import use_compilation_cache

use_compilation_cache()
double = jax.jit(lambda x: 2 * x)
double(np.ones(3))
folder = Path(jax.config.jax_compilation_cache_dir)
(other,) = folder.iterdir()
double(np.ones(2))
(entry,) = set(folder.iterdir()) - {other}
entry.write_bytes(entry.read_bytes()[:100])
for _ in range(2):
    jax.clear_caches()
    print(double(np.ones(2)), other.exists(), entry.stat().st_size > 100)
"""


def test_a_damaged_entry_is_compiled_again_once(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | cache, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["[2. 2.] True True"] * 2, done.stderr
    assert done.stderr.count("was damaged") == 1 and "Error" not in done.stderr


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("VCC_CACHE", str(tmp_path))
    monkeypatch.setenv("VCC_COMPILED_LIMIT_GB", "0.0000025")
    (folder := tmp_path / "compiled").mkdir()
    for name, (read, written) in {"unused": (2, 2), "read": (4, 1), "new": (3, 3)}.items():
        (folder / name).write_bytes(bytes(1000))
        os.utime(folder / name, (read, written))
    trim_cache()
    assert sorted(path.name for path in folder.iterdir()) == ["new", "read"]


def test_traces_are_kept_only_within_the_outermost_span():
    calls = []
    trace = traced_once(lambda name: calls.append(name))
    for _ in range(2):
        with reusing_traces():
            with reusing_traces():
                trace("inside")
            trace("inside")
        trace("outside")
    assert calls == ["inside", "outside"] * 2

import functools
import importlib
import logging
import os
import pkgutil

import jax
import numpy as np
import pytest
from support.tiny import LINEAR, PRESET

import vcc_jax
from vcc_jax.losses import alignment
from vcc_jax.models.backbones import registry
from vcc_jax.resolution.loading import load_config
from vcc_jax.runtime import compilation_cache
from vcc_jax.runtime.devices import select_devices
from vcc_jax.runtime.executables import Executable
from vcc_jax.runtime.method import Method
from vcc_jax.runtime.program_names import program_name


@pytest.fixture
def cache(tmp_path, caplog):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0.0}
    usual = {name: jax.config.values[name] for name in settings}
    caplog.set_level(logging.INFO, "vcc_jax")
    for name, value in settings.items():
        jax.config.update(name, value)
    yield tmp_path
    for name, value in usual.items():
        jax.config.update(name, value)


class Scaling:
    """Each call is a later process's: it finds nothing in memory."""

    def __init__(self):
        self.traces = 0

    def __call__(self, factor, recipe, size=3, prints=False):
        findings = set()

        def scale(state, rows, _):
            self.traces += 1
            findings.add("traced")
            if prints:
                jax.debug.print("{}", state)
            return {"scaled": factor * state + rows}

        devices = select_devices(1)
        function = Executable(devices.pmap(scale), devices.all, "the test", recipe, findings)
        found = function(np.ones(size, np.float32), np.zeros(1, np.float32), None)["scaled"]
        assert findings == {"traced"}
        return found.tolist()


def test_a_named_program_is_neither_traced_nor_compiled_again(cache, caplog):
    scale = Scaling()
    assert scale(2, "twice") == scale(2, "twice") == [2, 2, 2]
    assert (scale.traces, caplog.text.count("Compiling the test")) == (1, 1)
    assert scale(2, "twice", size=1) == [2] and scale(3, "thrice") == [3, 3, 3]
    with jax.default_matmul_precision("highest"):
        scale(2, "twice")
    assert scale.traces == 4


def test_the_users_code_is_always_traced_and_so_never_stale(cache, caplog):
    scale = Scaling()
    assert [scale(factor, Scaling)[0] for factor in (2, 5, 2)] == [2, 5, 2]
    assert (scale.traces, caplog.text.count("Compiling the test")) == (3, 2)


def test_programs_with_one_text_that_read_different_arguments_stay_apart(cache):
    def double(name):
        devices = select_devices(1)
        function = devices.pmap(lambda state, _rows, _extras: 2 * state[name])
        state = {"a": np.float32(1), "b": np.float32(5)}
        return float(Executable(function, devices.all, "the test", Scaling)(state, np.zeros(1), np.zeros(1)))

    assert (double("a"), double("b")) == (2, 10)


def test_a_program_that_calls_back_is_not_kept(cache, capfd):
    scale = Scaling()
    scale(2, "prints", prints=True), scale(2, "prints", prints=True)
    jax.effects_barrier()
    assert scale.traces == capfd.readouterr().out.count("[1. 1. 1.]") == 2


def test_a_damaged_entry_is_made_again(cache, caplog):
    scale = Scaling()
    scale(2, "twice")
    (entry,) = cache.glob("program-*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert scale(2, "twice") == scale(2, "twice") == [2, 2, 2]
    assert "was damaged" in caplog.text and scale.traces == 2


def test_the_entries_used_longest_ago_go_first(cache, monkeypatch):
    monkeypatch.setenv("VCC_COMPILED_LIMIT_GB", "0.0000025")
    (cache / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate(("old", "older"), 1):
        compilation_cache.write(name, bytes(1000))
        os.utime(cache / f"{name}-vcc", (1000 - age, 1000 - age))
    compilation_cache.read("older")
    compilation_cache.write("new", bytes(1000))
    assert sorted(path.name for path in cache.iterdir()) == ["new-vcc", "notes.txt", "older-vcc"]


def name_of(source, overrides=None):
    return program_name(Method.from_config(load_config(source, overrides), 2))


def test_only_programs_that_are_wholly_shipped_have_names(monkeypatch):
    for module in pkgutil.walk_packages(vcc_jax.__path__, "vcc_jax."):
        if module.name.split(".")[1] in ("batches", "layers", "losses", "models", "ops"):
            importlib.import_module(module.name)
    names = {
        name_of(PRESET, changes) for changes in ({}, {"model.neighbours": 5}, {"input.mean": (0.1,) * 3})
    }
    assert len(names - {None}) == 3 and name_of(PRESET) in names
    assert name_of(LINEAR) is None
    with monkeypatch.context() as patch:
        patch.setitem(registry.BACKBONES, "mine", functools.partial(Scaling))
        assert name_of(PRESET) is None
    monkeypatch.setattr(alignment, "_over_blocks", functools.wraps(alignment._over_blocks)(lambda *_: None))
    assert name_of(PRESET) is None

import os
import platform
import subprocess
import sys

import pytest

from vcc_jax import hardware
from vcc_jax.cli import main

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has the setting")


@pytest.fixture
def restarts(monkeypatch):
    """Says whether `vcc WORDS` restarts itself, without running the command."""
    environments = []
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(os, "execve", lambda program, words, environment: environments.append(environment))
    monkeypatch.setattr(main, "_run", lambda args, extra: 0)

    def ask(words):
        monkeypatch.setattr(sys, "argv", ["vcc", *words.split()])
        environments.clear()
        main.command()
        return [one["GLIBC_TUNABLES"] for one in environments] == ["glibc.malloc.hugetlb=1"]

    return ask


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train vcc_net --data D --out R", True),
        ("evaluate R --data D", True),
        ("predict R image.png", True),
        ("explain R image.png --out O", True),
        ("demo", True),
        ("bench vcc_net", True),
        ("sweep study --data D --out O", True),
        ("read D --run R", True),
        ("report R --out page.html --mistakes", True),
        ("sweep", False),
        ("sweep study --dry-run", False),
        ("sweep study --data D --out O --slurm", False),
        ("read D", False),
        ("report R --out page.html", False),
        ("data check D", False),
        ("gaze export.tsv --out fixations.csv", False),
        ("compare R S", False),
        ("configs", False),
    ],
)
def test_only_commands_that_run_a_model_restart(restarts, words, expected):
    assert restarts(words) == expected


@pytest.mark.parametrize(
    ("platforms", "has_plugin", "has_driver", "expected"),
    [
        ("", True, True, False),
        ("", True, False, True),
        ("", False, True, True),
        ("cpu", True, True, True),
        ("tpu,cpu", False, False, False),
    ],
)
def test_no_restart_for_an_accelerator(
    restarts, monkeypatch, tmp_path, platforms, has_plugin, has_driver, expected
):
    if has_plugin:
        (tmp_path / "made_up_plugin").mkdir()
    if has_driver:
        (tmp_path / "driver").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hardware, "_ACCELERATORS", {"made_up_plugin": (tmp_path / "driver",)})
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    assert restarts("demo") == expected


def test_a_setting_of_the_user_is_kept(restarts, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert not restarts("demo")


@pytest.mark.parametrize(("words", "starts"), [("--help", 1), ("train --help", 1), ("demo --mistyped", 2)])
def test_the_real_program_decides_without_jax(words, starts):
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    command = [sys.executable, "-X", "importtime", "-m", "vcc_jax", *words.split()]
    result = subprocess.run(
        command, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
    )
    imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
    assert imported.count("vcc_jax.cli.main") == starts
    assert "jax" not in imported

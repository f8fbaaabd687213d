"""One tiny VCC-Net that tests share, because every new shape or model is another compilation."""

import json
import subprocess
import sys
from pathlib import Path

from vcc_jax.cli.main import main

EXAMPLE_DATA = Path(__file__).resolve().parents[2] / "data" / "example"
PRESET = "vcc_net_small"
TINY = {
    "model.size": "pico",
    "model.head": (16,),
    "data.image_size": 32,
    "train.batch_size": 6,
    "train.steps": 5,
    "train.log_every": 1,
}


def words(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def vcc(capsys, *arguments):
    """Runs a command in this process: its exit code, stdout and stderr."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def vcc_json(capsys, *arguments):
    code, out, err = vcc(capsys, *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def start_vcc(*arguments, **options):
    """Starts a command in a process of its own, which can have its own device count."""
    command = [sys.executable, "-m", "vcc_jax", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err

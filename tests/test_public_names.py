"""What an editor sees of `import vcc_jax`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import vcc_jax

PACKAGE = Path(vcc_jax.__file__).parent
PROGRAM = """\
import vcc_jax

run = vcc_jax.train("vcc_net_small", data="data", out="run", overrides={"train.epochs": 1})
print(run.path.name, vcc_jax.load(run.path).classes)
vcc_jax.trian("vcc_net_small", data="data", out="run")  # attr-defined
vcc_jax.train("vcc_net_small", data="data", out="run", epochs=1)  # call-arg
vcc_jax.train("vcc_net_small", data=3, out="run")  # arg-type
print(run.folder)  # attr-defined
"""


def test_a_type_checker_finds_exactly_the_mistakes_in_a_users_program(tmp_path):
    assert (PACKAGE / "py.typed").is_file()
    (tmp_path / "vcc_jax").symlink_to(PACKAGE)
    (tmp_path / "program.py").write_text(PROGRAM + "".join(f"vcc_jax.{name}\n" for name in vcc_jax.__all__))
    # Reading JAX and the other libraries would take minutes.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "program.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", printed, re.M)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.split("# ")[1]) for number, line in lines if "#" in line], printed


def test_every_public_name_is_a_function_or_class_of_that_name():
    for name in vcc_jax.__all__:
        found = getattr(vcc_jax, name)
        assert (inspect.isfunction(found) or inspect.isclass(found)) and found.__name__ == name

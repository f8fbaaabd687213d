"""`python -m vcc_jax` is the `vcc` command."""

from vcc_jax.cli.main import command

if __name__ == "__main__":
    raise SystemExit(command())

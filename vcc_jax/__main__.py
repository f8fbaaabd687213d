"""`python -m vcc_jax` is the `vcc` command."""

from vcc_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())

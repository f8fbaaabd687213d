"""Parses the command line and turns a user's mistake into one message."""

import argparse
import contextlib
import importlib
import io
import logging
import pkgutil
import sys
from collections.abc import Iterator, Sequence

from vcc_jax.cli import commands
from vcc_jax.cli.huge_pages import restart_with_huge_pages
from vcc_jax.cli.options import take_overrides
from vcc_jax.errors import Interrupted, TrainingError, UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vcc",
        description="Gaze-guided medical image classification. Research software, not a medical device.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    return parser


@contextlib.contextmanager
def showing_logs() -> Iterator[None]:
    """Sends this package's logs, and no library's, to stderr."""
    logger, handler = logging.getLogger("vcc_jax"), logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, extra = parser.parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # A name that the locale lacks is no reason to fail.
    try:
        take_overrides(args, extra)
        with showing_logs():
            return args.run(args) or 0
    except (UserError, OSError) as error:
        print(f"vcc: error: {error}", file=sys.stderr)
        return 2
    except TrainingError as error:
        print(f"vcc: error: {error}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(f"vcc: {stop.message}", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("vcc: interrupted", file=sys.stderr)
        return 130


def command() -> int:
    """The `vcc` program, which unlike `main` owns its process."""
    restart_with_huge_pages()
    return main()

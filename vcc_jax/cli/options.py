"""Options that several commands share."""

import argparse
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from vcc_jax.errors import UserError
from vcc_jax.files import local_path

if TYPE_CHECKING:
    from vcc_jax.inference.predictor import Predictor

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_OVERRIDE = re.compile(r"([A-Za-z_][\w.]*|train\.rate_factors\.[\w./]+)=(.*)", re.DOTALL)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Lets the command take `key=value` words, which arrive as the dict `args.overrides`."""
    parser.epilog = "Trailing key=value words override the config; `vcc configs NAME` prints every key."
    parser.set_defaults(overrides={})


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value instead of a table")


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, metavar="N", help="use N local devices (default: all); virtual ones on a CPU"
    )


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """The arguments that `join_hosts` reads."""
    add_devices(parser)
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--hosts", metavar="HOW", help="slurm, tpu, or the first process's HOST:PORT")
    hosts.add_argument("--processes", type=int, metavar="N", help="with HOST:PORT: how many there are")
    hosts.add_argument(
        "--process-id", type=int, metavar="I", help="with HOST:PORT: this one's number, from 0"
    )


def join_hosts(args: argparse.Namespace) -> None:
    from vcc_jax.runtime import devices, hosts

    if args.hosts:
        devices.reserve_virtual_devices(args.devices)
        hosts.join_hosts(args.hosts, args.processes, args.process_id)
    hosts.refuse_idle_nodes(args.devices)


def picked(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that a command hands on to its function under the same names."""
    return {name: getattr(args, name) for name in names}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_result(args: argparse.Namespace, value: object, text: str) -> None:
    """Prints `value` under --json, and otherwise `text`."""
    if args.json:
        print_json(value)
    else:
        print(text)


def _is_override(word: object) -> bool:
    return isinstance(word, str | Path) and bool(_OVERRIDE.fullmatch(str(word))) and not Path(word).exists()


def take_overrides(args: argparse.Namespace, extra: list[str]) -> None:
    """Collects `key=value` words from wherever argparse left them: a list argument or the leftovers."""
    words = []
    if hasattr(args, "overrides"):
        for values in vars(args).values():
            if isinstance(values, list):
                words += [str(value) for value in values if _is_override(value)]
                values[:] = [value for value in values if not _is_override(value)]
        words += [word for word in extra if _OVERRIDE.fullmatch(word)]
        args.overrides = dict(word.split("=", 1) for word in words)
    if unknown := [word for word in extra if word not in words]:
        raise UserError(f"Unrecognised arguments: {' '.join(unknown)}. See --help.")


def refuse_urls(args: argparse.Namespace) -> None:
    """Refuses an argument that is a URL, which no command takes. An override's value is left to its config key."""
    for given in vars(args).values():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, Path) or (isinstance(value, str) and "://" in value):
                local_path(value)


def add_run(parser: argparse.ArgumentParser) -> None:
    """The arguments that `load_run` reads."""
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--checkpoint", choices=("best", "latest"), default="best", help="default: best on validation"
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="run the config file of someone else's own model"
    )
    add_devices(parser)
    add_overrides(parser)


def load_run(args: argparse.Namespace, folder: str | Path | None = None) -> "Predictor":
    """The RUN of the command line, or another `folder` with the same options."""
    from vcc_jax.inference.predictor import load

    return load(folder or args.folder, args.overrides, **picked(args, "checkpoint", "devices", "trust_code"))

"""`vcc cache` and `vcc cache prune`."""

import argparse
from typing import Literal, TypeAlias

from vcc_jax.cli.options import Commands, add_json, print_json
from vcc_jax.records.cache import DEFAULT_DAYS, CacheReport, prune_cache, show_cache

_Size: TypeAlias = Literal["bytes", "in_use_bytes", "removed_bytes"]


def register(commands: Commands) -> None:
    parser = commands.add_parser("cache", help="show what the cache holds, or prune it")
    add_json(parser)
    parser.set_defaults(run=run_show)
    actions = parser.add_subparsers(title="commands", metavar="COMMAND")

    show = actions.add_parser("show", help="the size of each part (the default)")
    prune = actions.add_parser("prune", help="remove what has not been used lately; safe while jobs run")
    prune.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help="records, surveys, arrays, compiled or weights (default: all but weights)",
    )
    age = prune.add_mutually_exclusive_group()
    age.add_argument(
        "--older-than",
        type=float,
        default=DEFAULT_DAYS,
        metavar="DAYS",
        help=f"what has not been used for this long (default: {DEFAULT_DAYS:g})",
    )
    age.add_argument("--all", action="store_true", help="whatever its age")
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    prune.set_defaults(run=run_prune)
    for action in (show, prune):
        add_json(action)


def run_show(args: argparse.Namespace) -> None:
    _print(show_cache(), {"size": "bytes", "in use": "in_use_bytes"}, args.json)


def run_prune(args: argparse.Namespace) -> None:
    report = prune_cache(args.parts, older_than=0 if args.all else args.older_than, dry_run=args.dry_run)
    removed = "would go" if args.dry_run else "removed"
    _print(report, {removed: "removed_bytes", "left": "bytes", "in use": "in_use_bytes"}, args.json)


def _print(report: CacheReport, columns: dict[str, _Size], as_json: bool) -> None:
    """`columns` has the report's key for each title."""
    if as_json:
        print_json(report)
        return
    sizes = {name: [part[key] for key in columns.values()] for name, part in report["parts"].items()}
    sizes["total"] = [sum(column) for column in zip(*sizes.values(), strict=True)]
    print(f"Cache: {report['folder']}\n")
    print("part".ljust(8), *(title.rjust(12) for title in columns))
    for name, row in sizes.items():
        print(name.ljust(8), *(f"{size / 1e6:,.1f} MB".rjust(12) for size in row))

"""The commands of a reader study: `vcc read` and `vcc readings`."""

import argparse
import csv
import re
import shlex
import sys
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, picked, print_result
from vcc_jax.errors import UserError


def add_read(commands: Commands) -> None:
    parser = commands.add_parser("read", help="label images in a browser while the mouse is recorded")
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a data folder, or a plain folder of images")
    add("--out", type=Path, metavar="DIR", help="where readings go (default: DATA-readings, beside DATA)")
    add("--classes", nargs="+", metavar="A,B", help="the answers to choose from (default: DATA's labels)")
    add("--ordinal", action="store_true", help="the classes are grades, from the lowest to the highest")
    add(
        "--findings",
        nargs="+",
        metavar="A,B",
        help="in place of --classes: readers choose any number of these",
    )
    add("--label-column", metavar="NAME", help="DATA's column of known labels (default: as before, or label)")
    # `args.run` is the command itself.
    add("--run", type=Path, dest="model", metavar="RUN", help="show this model after each answer")
    add("--port", type=int, default=8750, metavar="N", help="default: 8750; 0 picks a free one")
    add("--host", default="127.0.0.1", help="default: this machine only; any other needs the printed token")
    add("--token", action="store_true", help="ask for a token on this machine too, if others log in to it")
    add("--new-token", action="store_true", help="replace the token, so that earlier addresses stop working")
    add(
        "--allow-host",
        action="append",
        dest="allow_hosts",
        default=[],
        metavar="NAME",
        help="another name of this machine",
    )
    add("--in-order", action="store_false", dest="shuffle", help="keep DATA's order (default: shuffled)")
    parser.set_defaults(run=run_read, runs_model=lambda args: args.model is not None)


def _names(words: list[str] | None) -> list[str] | None:
    """The names in several words, or in one list with commas, which the shell may have cut at its spaces."""
    if not words:
        return None
    typed = [word.replace("\N{FULLWIDTH COMMA}", ",") for word in words]
    # Among several words, "effusion, left" and "1,5" are names.
    if len(words) > 1 and not any(re.search(r"^,|,$|[^\d\s],\S", word) for word in typed):
        return words
    cells = next(csv.reader([" ".join(" ".join(typed).split())], skipinitialspace=True), [])
    return [name for name in cells if name]


def run_read(args: argparse.Namespace) -> None:
    from vcc_jax.station.server import Station

    question = {"classes": _names(args.classes), "findings": _names(args.findings), "ordinal": args.ordinal}
    options = picked(args, "label_column", "shuffle", "host", "port", "token", "new_token", "allow_hosts")
    station = Station(args.data, args.out, run=args.model, **question, **options)
    print(f"Open {station.url}")
    print(
        f"{len(station.study.entries):,} images, with {station.study.question}. "
        f"Each answer is saved at once in {station.out}. Ctrl-C stops.",
        flush=True,
    )
    station.serve()
    if len(station.readings):
        folder = shlex.quote(str(station.out))
        print(f"{len(station.readings):,} readings. See how readers agree with: vcc readings {folder}")
        print(f"Train with: vcc train vcc_net_small --data {folder} --out RUN")


def add_readings(commands: Commands) -> None:
    parser = commands.add_parser("readings", help="show a reader study's progress, agreement and disputes")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that `vcc read` writes to")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--withdraw", metavar="READER", help="leave this reader out; nothing is deleted")
    change.add_argument("--restore", metavar="READER", help="take a withdrawal back")
    change.add_argument("--erase", metavar="READER", help="delete all that is this reader's, for good")
    parser.add_argument("--image", metavar="ID", help="withdraw or restore only the reading of this image")
    add_json(parser)
    parser.set_defaults(run=run_readings)


def run_readings(args: argparse.Namespace) -> None:
    from vcc_jax.station.readings import erase_reader, withdraw_readings
    from vcc_jax.station.summary import summarise_readings
    from vcc_jax.station.summary_text import format_summary

    restore = args.restore is not None
    reader = args.restore if restore else args.withdraw
    if reader is not None:
        count = withdraw_readings(args.folder, reader, args.image, restore=restore)
        print(f"Readings {'restored' if restore else 'withdrawn'}: {count:,}.", file=sys.stderr)
    elif args.image is not None:
        raise UserError("--image needs --withdraw READER or --restore READER.")
    elif args.erase is not None:
        print(f"Readings erased: {erase_reader(args.folder, args.erase):,}.", file=sys.stderr)
    summary = summarise_readings(args.folder)
    print_result(args, summary, format_summary(summary))

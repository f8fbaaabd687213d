"""`vcc read`."""

import argparse
import csv
import shlex
from pathlib import Path

from vcc_jax.cli.options import Commands


def register(commands: Commands) -> None:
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
    add("--label-column", metavar="NAME", help="DATA's column of known labels (default: the run's, or label)")
    # `args.run` is the command itself.
    add("--run", type=Path, dest="model", metavar="RUN", help="show this model after each answer")
    add("--port", type=int, default=8750, metavar="N", help="default: 8750; 0 picks a free one")
    add("--host", default="127.0.0.1", help="default: this machine only; any other needs the printed token")
    add("--token", action="store_true", help="ask for a token on this machine too, if others log in to it")
    add("--new-token", action="store_true", help="replace the token, so that earlier addresses stop working")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name of this machine")
    add("--in-order", action="store_true", help="keep DATA's order (default: shuffled for each reader)")
    parser.set_defaults(run=run, runs_model=lambda args: args.model is not None)


def _names(words: list[str] | None) -> list[str] | None:
    """Several words, or one with commas."""
    if words and len(words) == 1:
        return next(csv.reader([" ".join(words[0].split())], skipinitialspace=True), [])
    return words


def run(args: argparse.Namespace) -> None:
    from vcc_jax.station.server import Station

    station = Station(
        args.data,
        args.out,
        classes=_names(args.classes),
        ordinal=args.ordinal,
        findings=_names(args.findings),
        label_column=args.label_column,
        run=args.model,
        host=args.host,
        port=args.port,
        token=args.token,
        new_token=args.new_token,
        allow_hosts=args.allow_host,
        shuffle=not args.in_order,
    )
    print(f"Open {station.url}")
    print(
        f"{len(station.study.entries):,} images. Each answer is saved at once in {station.out}. Ctrl-C stops.",
        flush=True,
    )
    station.serve()
    if len(station.readings):
        folder = shlex.quote(str(station.out))
        print(f"{len(station.readings):,} readings. See how readers agree with: vcc readings {folder}")
        print(f"Train with: vcc train vcc_net_small --data {folder} --out RUN")

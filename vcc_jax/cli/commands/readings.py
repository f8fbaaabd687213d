"""`vcc readings`."""

import argparse
import sys
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, print_json
from vcc_jax.errors import UserError


def register(commands: Commands) -> None:
    parser = commands.add_parser("readings", help="show a reader study's progress, agreement and disputes")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that `vcc read` writes to")
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--withdraw", metavar="READER", help="leave this reader out; nothing is deleted")
    change.add_argument("--restore", metavar="READER", help="take a withdrawal back")
    parser.add_argument("--image", metavar="ID", help="withdraw or restore only the reading of this image")
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.station.summary import summarise_readings
    from vcc_jax.station.summary_text import format_summary
    from vcc_jax.station.withdrawal import withdraw_readings

    restore = args.restore is not None
    reader = args.restore if restore else args.withdraw
    if reader is not None:
        count = withdraw_readings(args.folder, reader, args.image, restore=restore)
        print(f"Readings {'restored' if restore else 'withdrawn'}: {count:,}.", file=sys.stderr)
    elif args.image is not None:
        raise UserError("--image needs --withdraw READER or --restore READER.")
    summary = summarise_readings(args.folder)
    if args.json:
        print_json(summary)
    else:
        print(format_summary(summary))

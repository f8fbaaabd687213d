"""`vcc export`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, add_run, load_run, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("export", help="one file that runs the model with JAX alone")
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--gaze", action="store_true", help="the model also takes a reader's gaze")
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.display import format_table, printable
    from vcc_jax.inference.export import export

    description = export(load_run(args), out=args.out, gaze=args.gaze)
    if args.json:
        print_json(description)
        return
    print(printable(f"Wrote {args.out}, with the classes {', '.join(description['classes'])}."))
    rows = [[one["name"], " x ".join(map(str, one["shape"])), one["dtype"]] for one in description["inputs"]]
    print(format_table([["input", "shape", "type"], *rows]))

"""`vcc report`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("report", help="one self-contained HTML page about runs or a sweep")
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run, one of its evaluations/NAME, or a sweep"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ends in .html")
    parser.add_argument(
        "--mistakes",
        type=int,
        nargs="?",
        const=6,
        default=0,
        metavar="N",
        help="show the images and ids of each run's N (6) most confident mistakes",
    )
    parser.add_argument("--data", type=Path, help="for --mistakes, if the evaluated data has moved")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="for --mistakes: run the config file of someone else's model",
    )
    parser.set_defaults(run=run, runs_model=lambda args: args.mistakes > 0)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.figures.report.page import report

    print(report(args.runs, out=args.out, mistakes=args.mistakes, data=args.data, trust_code=args.trust_code))

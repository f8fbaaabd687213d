"""`vcc compare`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("compare", help="a table of methods with paired tests")
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="an evaluated run, one of its evaluations/NAME, or another tool's predictions.csv",
    )
    parser.add_argument(
        "--group",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "RUN"),
        help="take these runs as the seeds or folds of one method",
    )
    parser.add_argument(
        "--metric",
        help="whose differences are shown: a metric, robust_auc, attention_cc or loss/TERM (default: auc or kappa)",
    )
    parser.add_argument("--trust-code", action="store_true", help="run the code of someone else's own metric")
    parser.add_argument("--split", help="default: test, or the only split that was evaluated")
    parser.add_argument("--baseline", metavar="NAME", help="pair each method with this one only")
    parser.add_argument("--positive-class", metavar="CLASS", help="default: the runs' own")
    parser.add_argument("--format", choices=["table", "markdown", "latex"], default="table")
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.comparison.compare import compare
    from vcc_jax.evaluation.comparison.formats import format_comparison

    groups: dict[str, list[str]] = {}
    for name, *runs in args.group:
        groups.setdefault(name, []).extend(runs)
    result = compare(
        args.runs,
        groups=groups,
        metric=args.metric,
        split=args.split,
        baseline=args.baseline,
        positive_class=args.positive_class,
        trust_code=args.trust_code,
    )
    if args.json:
        print_json(result)
    else:
        print(format_comparison(result, args.format))

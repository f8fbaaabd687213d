"""`vcc evaluate`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, add_run, load_run, print_json
from vcc_jax.scoring.results import EvaluationResult


def register(commands: Commands) -> None:
    parser = commands.add_parser("evaluate", help="metrics with 95%% intervals; writes predictions.csv")
    add_run(parser)
    parser.add_argument("--data", type=Path, required=True, help="the run's data folder, or another")
    parser.add_argument("--split", choices=("train", "validation", "test", "all"), default="test")
    parser.add_argument("--gaze", action="store_true", help="also give the model the readers' gaze")
    parser.add_argument(
        "--by", action="append", default=[], metavar="COLUMN", help="results for each value of a column"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write the results (default: RUN if plain, else RUN/evaluations/NAME)",
    )
    parser.add_argument(
        "--unrelated",
        action="store_true",
        help="ids shared with the run's data name other cases and patients",
    )
    add_json(parser)
    parser.set_defaults(run=run, runs_model=lambda args: True)


def print_result(result: EvaluationResult) -> None:
    from vcc_jax.evaluation.display import format_interval, format_number, format_result, format_table

    print(format_result(result))
    shown = ("accuracy", "auc", "recall", "specificity")
    for column, groups in result["by"].items():
        rows = [[column, "n", *shown]]
        for value, group in groups.items():
            estimates = (group["metrics"][name] for name in shown)
            cells = [
                f"{format_number(one['value'])} ({format_interval(one)})".removesuffix(" ()")
                for one in estimates
            ]
            rows.append([value or "(empty)", str(group["n"]), *cells])
        print("\n" + format_table(rows))


def run(args: argparse.Namespace) -> None:
    from vcc_jax.inference.evaluation import evaluate

    result = evaluate(
        load_run(args),
        data=args.data,
        split=args.split,
        gaze=args.gaze,
        by=args.by,
        out=args.out,
        unrelated=args.unrelated,
    )
    if args.json:
        print_json(result)
    else:
        print_result(result)

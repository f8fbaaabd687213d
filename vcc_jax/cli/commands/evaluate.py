"""`vcc evaluate`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, add_run, load_run, print_json
from vcc_jax.scoring.results import EvaluationResult


def register(commands: Commands) -> None:
    parser = commands.add_parser("evaluate", help="metrics with 95%% intervals; writes predictions.csv")
    add_run(parser)
    parser.add_argument("members", nargs="*", metavar="RUN", help="further runs, which make it an ensemble")
    parser.add_argument("--data", type=Path, required=True, help="the run's data folder, or another")
    parser.add_argument("--split", choices=("train", "validation", "test", "all"), default="test")
    parser.add_argument("--gaze", action="store_true", help="also give the model the readers' gaze")
    parser.add_argument(
        "--by", action="append", default=[], metavar="COLUMN", help="results for each value of a column"
    )
    parser.add_argument(
        "--shortcut",
        metavar="COLUMN",
        help="add robust AUC: the column is 1 where a case has the shortcut (default: a planted marker's)",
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
    parser.add_argument("--all", action="store_true", help="show every score, not only the leading ones")
    parser.add_argument(
        "--no-terms", action="store_true", help="do not score the loss terms, which takes a second pass"
    )
    parser.add_argument(
        "--explain",
        type=int,
        metavar="N",
        help="score occlusion maps on N cases; 0 for none (default: as many as are cheap)",
    )
    add_json(parser)
    parser.set_defaults(run=run, runs_model=lambda args: True)


def print_result(result: EvaluationResult, brief: bool = True) -> None:
    from vcc_jax.evaluation.display import format_result, format_table, group_rows

    print(format_result(result, brief))
    for column in result["by"]:
        print("\n" + format_table(group_rows(result, column)))


def run(args: argparse.Namespace) -> None:
    from vcc_jax.inference.evaluation import evaluate

    loaded = [load_run(args, Path(folder)) for folder in (args.folder, *args.members)]
    result = evaluate(
        loaded if args.members else loaded[0],
        data=args.data,
        split=args.split,
        gaze=args.gaze,
        by=args.by,
        shortcut=args.shortcut,
        out=args.out,
        unrelated=args.unrelated,
        terms=not args.no_terms,
        explain=args.explain,
    )
    if args.json:
        print_json(result)
    else:
        print_result(result, brief=not args.all)

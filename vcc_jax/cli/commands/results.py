"""The commands that give results: `vcc evaluate`, `vcc compare`, `vcc report` and `vcc demo`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from vcc_jax.cli import options
from vcc_jax.cli.options import Commands, picked, print_result
from vcc_jax.errors import UserError
from vcc_jax.scoring.results import EvaluationResult

_BY = "also for each value of a column; numbers are cut at their quartiles, or as in age:40,60"


def add_evaluate(commands: Commands) -> None:
    parser = commands.add_parser(
        "evaluate", help="score a run, or a sweep's chosen runs, with 95%% intervals"
    )
    add = parser.add_argument
    options.add_run(parser)
    add("members", nargs="*", metavar="RUN", help="further runs, which make it an ensemble")
    add("--data", type=Path, required=True, help="the run's data folder, or another")
    add("--split", choices=("train", "validation", "test", "all"), default="test")
    add("--gaze", action="store_true", help="also give the model the readers' gaze")
    add("--by", action="append", default=[], metavar="COLUMN", help=_BY)
    add(
        "--shortcut",
        metavar="COLUMN",
        help="add robust AUC: the column is 1 where a case has the shortcut (default: a planted marker's)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write the results (default: RUN if plain, else RUN/evaluations/NAME)",
    )
    add(
        "--unrelated",
        action="store_true",
        help="ids shared with the run's data name other cases and patients",
    )
    add("--all", action="store_true", help="show every score, not only the leading ones")
    add("--no-terms", action="store_false", dest="terms", help="do not score the loss terms")
    add(
        "--explain",
        type=int,
        metavar="N",
        help="score occlusion maps on N cases; 0 for none (default: as many as are cheap)",
    )
    add("--format", choices=["table", "markdown", "latex"], default="table", help="of a sweep's tables")
    options.add_json(parser)
    parser.set_defaults(run=run_evaluate, runs_model=lambda args: True)


def _format_evaluation(result: EvaluationResult, brief: bool = True) -> str:
    from vcc_jax.evaluation.display import format_result, format_table, group_rows

    groups = [format_table(group_rows(result, column)) for column in result["by"]]
    return "\n\n".join([format_result(result, brief), *groups])


def run_evaluate(args: argparse.Namespace) -> None:
    from vcc_jax.inference.evaluation import evaluate
    from vcc_jax.sweeps.results import is_sweep

    given = picked(args, "data", "split", "gaze", "shortcut", "unrelated", "explain", "terms")
    if is_sweep(args.folder):
        return _evaluate_sweep(args, given)
    loaded = [options.load_run(args, folder) for folder in (args.folder, *args.members)]
    result = evaluate(loaded if args.members else loaded[0], by=args.by, out=args.out, **given)
    print_result(args, result, _format_evaluation(result, brief=not args.all))


def _evaluate_sweep(args: argparse.Namespace, given: dict[str, Any]) -> None:
    from vcc_jax.sweeps.external import evaluate_sweep

    if args.members or args.out or args.by or args.checkpoint != "best":
        raise UserError(
            "A sweep is evaluated alone, and without --out, --by or --checkpoint. "
            "`vcc compare SWEEP/evaluations/NAME --by COLUMN` then gives its subgroups."
        )
    given |= picked(args, "overrides", "devices", "trust_code")
    results = evaluate_sweep(args.folder, **given)
    print_result(args, results.to_json(), results.format(args.format))


def add_compare(commands: Commands) -> None:
    parser = commands.add_parser("compare", help="a table of methods with paired tests")
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="an evaluated run or a sweep, one of their evaluations/NAME, or another tool's predictions.csv",
    )
    add(
        "--group",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "RUN"),
        help="take these runs as the seeds or folds of one method",
    )
    add(
        "--metrics",
        "--metric",
        metavar="A,B,C",
        help="the columns, each with paired tests: any scores of `vcc evaluate --all` (default: auc or kappa)",
    )
    add("--by", action="append", default=[], metavar="COLUMN", help=_BY)
    add("--data", type=Path, help="for --by, if the evaluated data has moved")
    add("--trust-code", action="store_true", help="run the code of someone else's own metric")
    add("--split", help="default: test, or the only split that was evaluated")
    add("--baseline", metavar="NAME", help="pair each method with this one only")
    add("--positive-class", metavar="CLASS", help="default: the runs' own")
    add("--format", choices=["table", "markdown", "latex"], default="table")
    options.add_json(parser)
    parser.set_defaults(run=run_compare)


def run_compare(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.comparison.compare import compare
    from vcc_jax.evaluation.comparison.formats import format_comparison
    from vcc_jax.sweeps.results import is_sweep, read_sweep

    groups: dict[str, list[Path]] = {}
    sweeps = [read_sweep(path) for path in args.runs if is_sweep(path)]
    for sweep in sweeps:
        if not sweep.evaluations or sweep.conditions:
            cause = "has several conditions" if sweep.conditions else "has no results yet"
            raise UserError(f"{sweep.path} {cause}. Name the runs to compare.")
        prefix = f"{sweep.path.resolve().name}: " if len(sweeps) > 1 else ""
        groups |= {prefix + method: runs for method, runs in sweep.evaluations.items()}
    for name, *runs in args.group:
        groups.setdefault(name, []).extend(map(Path, runs))
    usual_baseline = sweeps[0].baseline if len(sweeps) == 1 and sweeps[0].baseline in groups else None
    result = compare(
        [path for path in args.runs if not is_sweep(path)],
        groups=groups,
        metrics=args.metrics or (sweeps[0].comparison["metric"] if sweeps and sweeps[0].comparison else None),
        baseline=args.baseline or usual_baseline,
        **picked(args, "by", "data", "split", "positive_class", "trust_code"),
    )
    print_result(args, result, format_comparison(result, args.format))


def add_report(commands: Commands) -> None:
    parser = commands.add_parser("report", help="one self-contained HTML page about runs or a sweep")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, one of its evaluations/NAME, or a sweep")
    add("--out", type=Path, required=True, metavar="FILE", help="ends in .html")
    add(
        "--mistakes",
        type=int,
        nargs="?",
        const=6,
        default=0,
        metavar="N",
        help="show the images and ids of each run's N (6) most confident mistakes",
    )
    add("--data", type=Path, help="for --mistakes, if the evaluated data has moved")
    add(
        "--trust-code",
        action="store_true",
        help="for --mistakes: run the config file of someone else's model",
    )
    parser.set_defaults(run=run_report, runs_model=lambda args: args.mistakes > 0)


def run_report(args: argparse.Namespace) -> None:
    from vcc_jax.figures.report.page import report

    print(report(args.runs, out=args.out, mistakes=args.mistakes, data=args.data, trust_code=args.trust_code))


def add_demo(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="train and evaluate on synthetic images with synthetic gaze")
    parser.add_argument("--task", default="xray", help="xray (VCC-Net, the default) or fundus (DCAMIL)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/demo-TASK")
    options.add_devices(parser)
    options.add_json(parser)
    options.add_overrides(parser)
    parser.set_defaults(run=run_demo, runs_model=lambda args: True)


def run_demo(args: argparse.Namespace) -> None:
    from vcc_jax.demonstration import demo

    out = args.out or Path("runs", f"demo-{args.task}")
    result = demo(out, args.task, args.overrides, args.devices)
    data, run_folder = out / "data", out / "run"
    print_result(args, result | {"run": str(run_folder)}, _format_evaluation(result))
    if args.json:
        return
    print(f"\nThe synthetic images and synthetic gaze are in {data}, and the run is in {run_folder}. Next:")
    words = ["vcc", "predict", run_folder, min((data / "images").iterdir())]
    if args.task == "fundus":
        words += ["--gaze", data / "fixations.csv"]
    print("  " + shlex.join(map(str, words)))

"""The commands that train: `vcc train`, `vcc sweep` and `vcc configs`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_hosts, add_json, add_overrides, join_hosts, picked, print_result
from vcc_jax.errors import UserError


def add_train(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train a method; the same command again resumes")
    parser.add_argument("config", metavar="CONFIG", help="a preset (see `vcc configs`), or a Python file")
    parser.add_argument("--data", type=Path, required=True, help="a data folder")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    add_hosts(parser)
    add_overrides(parser)
    parser.set_defaults(run=run_train, runs_model=lambda args: True)


def run_train(args: argparse.Namespace) -> None:
    from vcc_jax.resolution.loading import load_config

    config = load_config(args.config, args.overrides)  # A mistyped key is refused before JAX loads.

    from vcc_jax.evaluation.display import format_number
    from vcc_jax.runtime import hosts
    from vcc_jax.runtime.checkpoints import CheckpointDir
    from vcc_jax.training.monitor import Monitor
    from vcc_jax.training.train import train

    join_hosts(args)
    trained = train(config, data=args.data, out=args.out, devices=args.devices)
    if hosts.is_writer() and (best := CheckpointDir(trained.best).notes()) and best.scores:
        name = Monitor.of(config.train.select, config).name
        score = format_number(best.scores.get(name))
        print(
            f"{trained}: the best validation {'AUC' if name == 'auc' else name} is {score}, at step {best.step}."
        )


class _SbatchOption(argparse.Action):
    """An option that collects into a dict: in a list, `key=value` words would be taken for overrides."""

    def __call__(
        self, parser: object, args: argparse.Namespace, word: object, option: str | None = None
    ) -> None:
        key, has_value, value = str(word).partition("=")
        args.sbatch = (args.sbatch or {}) | {key: value if has_value else True}


def add_sweep(commands: Commands) -> None:
    parser = commands.add_parser("sweep", help="run a grid or a search; the same command again resumes")
    add = parser.add_argument
    add("study", nargs="?", metavar="STUDY", help="a shipped study, or a Python file; none lists the studies")
    add("--data", type=Path, help="a data folder")
    add("--out", type=Path, metavar="DIR", help="the sweep folder")
    add("--small", action="store_true", help="run the methods at a size for a CPU")
    add("--dry-run", action="store_true", help="check and list the trials, and run nothing")
    add("--seeds", type=int, metavar="N", help="seeds 0 to N-1 instead of the study's")
    add("--only", action="append", default=[], metavar="METHOD", help="run this method only; may be repeated")
    add("--skip", action="append", default=[], metavar="METHOD", help="leave this method out; likewise")
    add("--published", metavar="DATA_SET", help="show the published figures for this set, such as SIIM-ACR")
    add("--retry-failed", action="store_true", help="run failed trials again")
    add(
        "--give-up",
        action="append",
        default=[],
        metavar="TRIAL",
        help="go on without the setting of a trial that this machine cannot run; may be repeated",
    )
    add(
        "--keep-checkpoints",
        action="store_true",
        help="keep the best checkpoint of beaten settings too, in this launch and all later ones",
    )
    add(
        "--workers",
        type=int,
        metavar="N",
        help="default: one a GPU, one on a CPU, 8 on Slurm; 0: this process",
    )
    add("--devices", type=int, metavar="N", help="devices for each worker")
    add("--pack", type=int, metavar="N", help="the most trials in one step (default: as many as pay and fit)")
    add("--slurm", action="store_true", help="run the workers as Slurm jobs")
    add(
        "--sbatch",
        action=_SbatchOption,
        metavar="KEY=VALUE",
        help="such as gpus=1; may be repeated; implies --slurm",
    )
    add("--no-wait", action="store_true", help="submit to Slurm and return")
    add("--format", choices=["table", "markdown", "latex"], default="table")
    add_json(parser)
    add_overrides(parser)
    parser.set_defaults(run=run_sweep, runs_model=_runs_trials_here)


def _runs_trials_here(args: argparse.Namespace) -> bool:
    return args.study is not None and not (args.dry_run or args.slurm or args.sbatch)


def run_sweep(args: argparse.Namespace) -> int:
    from vcc_jax.evaluation.display import format_table
    from vcc_jax.sweeps.launch import sweep
    from vcc_jax.sweeps.plan import list_trials
    from vcc_jax.sweeps.results import show_setting
    from vcc_jax.sweeps.study import list_studies

    if args.study is None:
        studies = list_studies()
        print_result(args, studies, format_table(list(studies.items())))
        return 0
    choice = picked(args, "overrides", "small", "seeds", "only", "skip", "published")
    if args.dry_run:
        trials = list_trials(args.study, **choice)
        rows = [[trial["name"], trial["method"], show_setting(trial["values"])] for trial in trials]
        print_result(args, trials, format_table([["trial", "method", "setting"], *rows]))
        return 0
    if args.data is None or args.out is None:
        raise UserError("vcc sweep needs --data and --out, unless it is a --dry-run.")
    options = picked(
        args, "data", "out", "workers", "devices", "pack", "retry_failed", "give_up", "keep_checkpoints"
    )
    slurm = args.sbatch or ({} if args.slurm else None)
    results = sweep(args.study, **choice, **options, slurm=slurm, wait=not args.no_wait)
    print_result(args, results.to_json(), results.format(args.format))
    lacks_a_result = any(trial["method"] not in results.chosen for trial in results.trials)
    return 1 if lacks_a_result and not args.no_wait else 0


def add_configs(commands: Commands) -> None:
    parser = commands.add_parser("configs", help="list the presets, or print one with every key")
    parser.add_argument("name", nargs="?", metavar="NAME", help="a preset, or a Python file")
    add_json(parser)
    add_overrides(parser)
    parser.set_defaults(run=run_configs)


def run_configs(args: argparse.Namespace) -> None:
    from vcc_jax.configuration.keys import flatten, show_value, to_plain
    from vcc_jax.resolution.loading import get_config, list_configs

    if args.name is None:
        result = list_configs()
        lines = [f"{name:<18} {summary}" for name, summary in result.items()]
    else:
        result = to_plain(get_config(args.name, args.overrides))
        lines = [f"{key}={show_value(value)}" for key, value in flatten(result).items()]
    print_result(args, result, "\n".join(lines))

"""`vcc train`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_devices, add_hosts, add_overrides, join_hosts


def register(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train a method; the same command again resumes")
    parser.add_argument("config", metavar="CONFIG", help="a preset (see `vcc configs`), or a Python file")
    parser.add_argument("--data", type=Path, required=True, help="a data folder")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    add_devices(parser)
    add_hosts(parser)
    add_overrides(parser)
    parser.set_defaults(run=run, runs_model=lambda args: True)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.resolution.loading import load_config

    config = load_config(args.config, args.overrides)  # A mistyped key is refused before JAX loads.

    from vcc_jax.evaluation.display import format_number
    from vcc_jax.runtime import hosts
    from vcc_jax.runtime.checkpoints import Slot
    from vcc_jax.training.criterion import Criterion
    from vcc_jax.training.launch import train

    join_hosts(args)
    trained = train(config, data=args.data, out=args.out, devices=args.devices)
    if hosts.is_writer() and (best := Slot(trained.best).notes()) and best.scores:
        name = Criterion.of(config.train.select, config).name
        score = format_number(best.scores.as_dict().get(name))
        print(
            f"{trained}: the best validation {'AUC' if name == 'auc' else name} is {score}, at step {best.step}."
        )

"""`vcc configs`."""

import argparse

from vcc_jax.cli.options import Commands, add_json, add_overrides, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("configs", help="list the presets, or print one with every key")
    parser.add_argument("name", nargs="?", metavar="NAME", help="a preset, or a Python file")
    add_json(parser)
    add_overrides(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.configuration.keys import flatten, show_value, to_plain
    from vcc_jax.resolution.loading import get_config, list_configs

    if args.name is None:
        result = list_configs()
        lines = [f"{name:<18} {summary}" for name, summary in result.items()]
    else:
        result = to_plain(get_config(args.name, args.overrides))
        lines = [f"{key}={show_value(value)}" for key, value in flatten(result).items()]
    if args.json:
        print_json(result)
    else:
        print("\n".join(lines))

"""`vcc import-torch`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_overrides


def register(commands: Commands) -> None:
    parser = commands.add_parser("import-torch", help="a checkpoint of the VCC-Net authors' code as a run")
    parser.add_argument("file", type=Path, metavar="FILE", help="a .pth or .safetensors file")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the new run folder")
    parser.add_argument("--classes", metavar="A,B", help="the outputs' names, in order (default: 0,1,...)")
    add_overrides(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.inference.torch_import import import_torch

    classes = [name.strip() for name in args.classes.split(",")] if args.classes else None
    print(import_torch(args.file, out=args.out, classes=classes, overrides=args.overrides))

"""`vcc explain`."""

import argparse
import itertools
from pathlib import Path

from vcc_jax.cli.options import Commands, add_run, load_run


def register(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="occlusion, Grad-CAM, attention, graph and bag figures")
    add_run(parser)
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="IMAGE",
        help="an image or a folder of them; further runs come before these",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--gaze", type=Path, metavar="FILE", help="fixations or a heat map: drawn, and given to the model"
    )
    parser.add_argument("--mask", type=Path, metavar="FILE", help="one image's lesion mask, to outline")
    parser.add_argument("--data", type=Path, help="the images' data folder, for their labels, masks and gaze")
    parser.add_argument("--class", dest="target", metavar="NAME", help="default: the predicted class")
    parser.add_argument(
        "--node", type=float, nargs=2, metavar=("X", "Y"), help="in pixels (default: the peak of attention)"
    )
    parser.add_argument("--block", type=int, metavar="N", help="the graph block, from 0")
    parser.add_argument(
        "--map", metavar="NAME", help="make only this explanation: occlusion, grad_cam or local_scores"
    )
    parser.set_defaults(run=run, runs_model=lambda args: True)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.figures.explain import explain
    from vcc_jax.runs.run import Run

    others = list(itertools.takewhile(lambda path: Run(path).info_file.is_file(), args.paths))
    runs = [load_run(args, Path(folder)) for folder in (args.folder, *others)]
    images = args.paths[len(others) :]
    options = {name: getattr(args, name) for name in ("gaze", "mask", "data", "target", "node", "block")}
    if args.map is not None:
        options["maps"] = args.map
    print(*explain(runs, images, out=args.out, **options), sep="\n")

"""`vcc predict`."""

import argparse
import logging
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, add_run, load_run, print_json
from vcc_jax.errors import UserError

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    parser = commands.add_parser("predict", help="class probabilities for images")
    add_run(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="an image, or a folder of them")
    parser.add_argument("--gaze", type=Path, metavar="FILE", help="a fixation table, or one image's heat map")
    add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.display import format_number, format_table

    if not args.images:
        raise UserError("Name at least one image.")
    predictor = load_run(args)
    log.info("Compiling, then predicting.")
    predictions = predictor.predict(args.images, args.gaze)
    if args.json:
        print_json([prediction.to_json() for prediction in predictions])
    else:
        rows = [
            [one.image, one.label, *map(format_number, one.probabilities.values())] for one in predictions
        ]
        print(format_table([["image", "label", *(f"p({name})" for name in predictor.classes)], *rows]))

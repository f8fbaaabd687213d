"""`vcc predict`."""

import argparse
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vcc_jax.cli.options import Commands, add_json, add_run, load_run
from vcc_jax.errors import UserError

if TYPE_CHECKING:
    from vcc_jax.inference.predictor import Prediction
    from vcc_jax.tasks.task import Task

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    parser = commands.add_parser("predict", help="class probabilities for images")
    add_run(parser)
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGE",
        help="an image, or a folder of them; further runs before them make an ensemble",
    )
    parser.add_argument("--gaze", type=Path, metavar="FILE", help="a fixation table, or one image's heat map")
    parser.add_argument(
        "--outputs",
        type=lambda names: [name.strip() for name in names.split(",")],
        action="extend",
        default=[],
        metavar="NAME,...",
        help="more of the model's outputs, such as features, for --json or --save",
    )
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="write probabilities and --outputs as an .npz file"
    )
    add_json(parser)
    parser.set_defaults(run=run, runs_model=lambda args: True)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.display import printable
    from vcc_jax.inference.ensemble import Ensemble
    from vcc_jax.inference.output_files import OutputFile
    from vcc_jax.inference.predictor import Failure, expand_images
    from vcc_jax.runs.run import Run

    members = list(itertools.takewhile(lambda path: Run(path).checkpoints.is_dir(), args.images))
    if len(args.images) == len(members):
        raise UserError("Name at least one image.")
    if args.outputs and not (args.json or args.save):
        raise UserError("A table cannot show --outputs. Add --save FILE.npz or --json.")
    file = OutputFile(args.save, args.outputs) if args.save else None
    images = expand_images(args.images[len(members) :])
    loaded = [load_run(args, Path(folder)) for folder in (args.folder, *members)]
    predictor = Ensemble(loaded) if members else loaded[0]
    results = predictor.predict_each(images, args.gaze, outputs=args.outputs)
    errors: list[str] = []
    flagged = 0

    def predictions() -> Iterator["Prediction"]:
        nonlocal flagged
        for result in results:
            if isinstance(result, Failure):
                errors.append(printable(result.error))
            else:
                flagged += bool(result.warnings)
                if file:
                    file.add(result)
                yield result

    if args.json:
        _print_lines(_json_lines(predictions(), args.outputs))
    else:
        _print_lines(_table_lines(predictions(), list(map(str, images)), predictor.task))
    if file:
        file.write()
    if flagged:
        log.warning(f"Warning: {flagged:,} of {len(images):,} predictions are flagged. Do not rely on those.")
    if errors:
        if len(images) > 1:
            errors.insert(0, f"No prediction for {len(errors):,} of {len(images):,} images:")
        raise UserError("\n  ".join(errors))


def _print_lines(lines: Iterable[str]) -> None:
    from tqdm import tqdm

    for line in lines:
        tqdm.write(line)  # Unlike print, it does not run into the progress bar.
        sys.stdout.flush()


def _json_lines(predictions: Iterable["Prediction"], outputs: Sequence[str]) -> Iterator[str]:
    """One JSON list. Each comma comes before its item, so that no item waits for the next."""
    lead = "["
    for prediction in predictions:
        yield f"{lead} {json.dumps(prediction.to_json(outputs), allow_nan=False)}"
        lead = ","
    yield "[]" if lead == "[" else "]"


def _table_lines(predictions: Iterable["Prediction"], names: Sequence[str], task: "Task") -> Iterator[str]:
    """The columns' widths follow from the names, so that no row waits for the rest."""
    from vcc_jax.evaluation.display import format_number, printable

    header = ["image", "label", *(f"p({name})" for name in task.classes)]
    columns = [
        ["image", *names],
        ["label", *task.classes],
        *([title, format_number(1)] for title in header[2:]),
    ]
    widths = [max(map(len, column)) for column in columns]
    order = list(range(len(header)))
    if task.is_multi_label:  # A list of findings has no fixed width, so it comes last.
        order.append(order.pop(1))

    def line(cells: Sequence[str], note: str = "") -> str:
        return printable("  ".join([*(cells[place].ljust(widths[place]) for place in order), note])).rstrip()

    for place, one in enumerate(predictions):
        if place == 0:
            yield line(header)
        note = " ".join(["Warning:", *one.warnings]) if one.warnings else ""
        yield line([one.image, one.label, *map(format_number, one.probabilities.values())], note)

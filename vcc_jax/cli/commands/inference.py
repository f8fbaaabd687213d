"""The commands that use a trained model: `vcc predict`, `vcc explain`, `vcc export` and `vcc import-torch`."""

import argparse
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vcc_jax.cli.options import Commands, add_json, add_overrides, add_run, load_run, picked, print_json
from vcc_jax.errors import UserError

if TYPE_CHECKING:
    from vcc_jax.inference.predictor import Prediction
    from vcc_jax.tasks.task import Task

log = logging.getLogger(__name__)


def add_predict(commands: Commands) -> None:
    parser = commands.add_parser("predict", help="class probabilities for images")
    add = parser.add_argument
    add_run(parser)
    add(
        "images",
        nargs="+",
        metavar="IMAGE",
        help="an image, or a folder of them; further runs before them make an ensemble",
    )
    add("--gaze", type=Path, metavar="FILE", help="a fixation table, or one image's heat map")
    add(
        "--outputs",
        type=lambda names: [name.strip() for name in names.split(",")],
        action="extend",
        default=[],
        metavar="NAME,...",
        help="more of the model's outputs, such as features, for --json or --save",
    )
    add("--save", type=Path, metavar="FILE", help="write probabilities and --outputs as an .npz file")
    add_json(parser)
    parser.set_defaults(run=run_predict, runs_model=lambda args: True)


def run_predict(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.display import printable
    from vcc_jax.inference.ensemble import Ensemble
    from vcc_jax.inference.prediction import Failure, OutputFile, expand_images
    from vcc_jax.runs.run import Run

    members = list(itertools.takewhile(lambda path: Run(path).checkpoints.is_dir(), args.images))
    if len(args.images) == len(members):
        raise UserError("Name at least one image.")
    if args.outputs and not (args.json or args.save):
        raise UserError("A table cannot show --outputs. Add --save FILE.npz or --json.")
    file = OutputFile(args.save, args.outputs) if args.save else None
    images = expand_images(args.images[len(members) :])
    loaded = [load_run(args, folder) for folder in (args.folder, *members)]
    predictor = Ensemble(loaded) if members else loaded[0]
    results = predictor.predict_each(images, args.gaze, outputs=args.outputs)
    log.info(printable(f"Operating point: {predictor.operating_point.describe()}."))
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
    """The table of predictions. The columns' widths follow from the names, so that no row waits for the rest."""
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


def add_explain(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="occlusion, Grad-CAM, attention, graph and bag figures")
    add = parser.add_argument
    add_run(parser)
    add(
        "paths",
        nargs="+",
        metavar="IMAGE",
        help="an image or a folder of them; further runs come before these",
    )
    add("--out", type=Path, required=True, metavar="DIR")
    add("--gaze", type=Path, metavar="FILE", help="fixations or a heat map: drawn, and given to the model")
    add("--mask", type=Path, metavar="FILE", help="one image's lesion mask, to outline")
    add("--data", type=Path, help="the images' data folder, for their labels, masks and gaze")
    add("--class", dest="target", metavar="NAME", help="default: the predicted class")
    add("--node", type=float, nargs=2, metavar=("X", "Y"), help="in pixels (default: the peak of attention)")
    add("--block", type=int, metavar="N", help="the graph block, from 0")
    add("--map", metavar="NAME", help="make only this explanation: occlusion, grad_cam or local_scores")
    parser.set_defaults(run=run_explain, runs_model=lambda args: True)


def run_explain(args: argparse.Namespace) -> None:
    from vcc_jax.figures.explain import explain
    from vcc_jax.runs.run import Run

    others = list(itertools.takewhile(lambda path: Run(path).info_file.is_file(), args.paths))
    runs = [load_run(args, folder) for folder in (args.folder, *others)]
    images = args.paths[len(others) :]
    options = picked(args, "gaze", "mask", "data", "target", "node", "block")
    if args.map is not None:
        options["maps"] = args.map
    print(*explain(runs, images, out=args.out, **options), sep="\n")


def add_export(commands: Commands) -> None:
    parser = commands.add_parser("export", help="one file that runs the model with JAX alone, or as ONNX")
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="model.jax or model.onnx")
    parser.add_argument("--gaze", action="store_true", help="the model also takes a reader's gaze")
    add_json(parser)
    parser.set_defaults(run=run_export)


def run_export(args: argparse.Namespace) -> None:
    from vcc_jax.evaluation.display import format_table, printable
    from vcc_jax.inference.export import export
    from vcc_jax.tasks.answers import describe_point

    description = export(load_run(args), out=args.out, gaze=args.gaze)
    if args.json:
        print_json(description)
        return
    print(printable(f"Wrote {args.out}, with the classes {', '.join(description['classes'])}."))
    print(
        printable(
            f"Operating point: {describe_point(description['operating_point'], description['thresholds'])}."
        )
    )
    rows = [[one["name"], " x ".join(map(str, one["shape"])), one["dtype"]] for one in description["inputs"]]
    print(format_table([["input", "shape", "type"], *rows]))


def add_import_torch(commands: Commands) -> None:
    parser = commands.add_parser("import-torch", help="a checkpoint of the VCC-Net authors' code as a run")
    parser.add_argument("file", type=Path, metavar="FILE", help="a .pth or .safetensors file")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the new run folder")
    parser.add_argument("--classes", metavar="A,B", help="the outputs' names, in order (default: 0,1,...)")
    add_overrides(parser)
    parser.set_defaults(run=run_import_torch)


def run_import_torch(args: argparse.Namespace) -> None:
    from vcc_jax.inference.torch_import import import_torch

    classes = [name.strip() for name in args.classes.split(",")] if args.classes else None
    print(import_torch(args.file, out=args.out, classes=classes, overrides=args.overrides))

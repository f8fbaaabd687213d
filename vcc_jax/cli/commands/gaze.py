"""`vcc gaze`."""

import argparse
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, print_json
from vcc_jax.errors import UserError


def _numbers(example: str) -> Callable[[str], tuple[float, ...]]:
    def parse(text: str) -> tuple[float, ...]:
        cells, wanted = (re.split(r"[x,]", words.lower()) for words in (text, example))
        if len(cells) != len(wanted) or not all(re.fullmatch(r" *-?\d+(\.\d+)? *", cell) for cell in cells):
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {example}")
        return tuple(map(float, cells))

    return parse


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "gaze",
        help="turn tracker exports into one fixation table",
        description="Reads Tobii, Gazepoint, EyeLink, SMI, Pupil Labs, BIDS, mouse logs and any table.",
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--out", required=True, type=Path, metavar="CSV", help="such as DATA/fixations.csv")
    parser.add_argument("--force", action="store_true", help="replace a CSV that this command did not write")
    add_json(parser)

    add = parser.add_argument_group("which image, which reader").add_argument
    add("--data", type=Path, help="a data folder: stimuli are matched to its ids, and it gives image sizes")
    add("--reader", metavar="NAME", help="default: the export's participant, else the file's name")
    add("--id", metavar="ID", help="the one image that the files belong to")
    add("--trials", type=Path, metavar="CSV", help="id, start, end (seconds on the tracker's clock), file")
    add("--stimulus-message", metavar="REGEX", help="the tracker's message whose group names the image")

    add = parser.add_argument_group("where the image was, if the export does not say").add_argument
    add("--shown", metavar="HOW", help="fit (centred, as large as fits), stretch, or actual (1:1)")
    add("--image-box", type=_numbers("420,0,1080,1080"), metavar="L,T,W,H", help="in screen pixels")
    add("--screen", type=_numbers("1920x1080"), metavar="WxH", help="default: the export's")
    add("--image-size", type=_numbers("1024x1024"), metavar="WxH", help="default: each image's in --data")
    add("--ignore-file-position", action="store_true", help="use these although the export gives a position")

    add = parser.add_argument_group("how to read the files").add_argument
    add(
        "--format",
        help="tobii, tobii-studio, tobii-glasses, gazepoint, eyelink, data-viewer, smi-samples, smi-events, "
        "pupil-core, pupil-cloud, bids, mouse, table",
    )
    add("--eye", help="left or right, where the export tells the eyes apart")
    add(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help="x, y, time, duration, end, id, reader, trial, eye, valid, event or fixation; repeat for each",
    )
    add("--units", help="screen-pixels, screen-fractions, image-pixels or image-fractions")
    add("--origin", help="top-left (default), or with y upwards bottom-left or centre")
    add("--time-unit", help="s, ms, us or ns")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.cases.gaze_import import convert_gaze

    if bad := [word for word in args.column if "=" not in word]:
        raise UserError(f"--column {bad[0]} should be ROLE=NAME, such as --column x=GazeX.")
    for_the_shell = ("run", "runs_model", "json", "column")
    options = {key: value for key, value in vars(args).items() if key not in for_the_shell}
    result = convert_gaze(**options, columns=dict(word.split("=", 1) for word in args.column))
    if args.json:
        files = [dataclasses.asdict(file) for file in result.files]
        counts = {"out": str(args.out), "fixations": len(result.fixations), "units": result.units}
        print_json(counts | {"files": files, "unmatched": result.unmatched})
        return
    for file in result.files:
        others = f", and {file.other_events:,} rows of other events" if file.other_events else ""
        print(
            f"{file.file}: {file.format}, {file.fixations:,} fixations by {file.found_by}; "
            f"dropped {file.lost:,} lost samples and {file.off_image:,} off-image fixations{others}"
        )
        if file.columns:
            print("  columns:", ", ".join(f"{role} is {name!r}" for role, name in file.columns.items()))
    if result.unmatched:
        print(f"Left out, as they match no single image of {args.data}: {', '.join(result.unmatched)}")
    images = len({row.id for row in result.fixations})
    readers = len({row.reader for row in result.fixations})
    print(
        f"Wrote {args.out}: {len(result.fixations):,} fixations, {images} image(s), {readers} reader(s). "
        f"x and y are {' or '.join(result.units)}, from the top left; durations are seconds."
    )

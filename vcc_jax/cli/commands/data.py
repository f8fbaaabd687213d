"""`vcc data check`, `vcc data build`, `vcc data preview` and `vcc data kvasir`."""

import argparse
from pathlib import Path

from vcc_jax.cli.options import Commands, add_json, add_overrides, print_json
from vcc_jax.errors import UserError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "data", help="check a data folder, build it as TFDS, or preview an image with its gaze"
    )
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    check = actions.add_parser("check", help="counts and every problem, before any training")
    check.add_argument("data", type=Path, metavar="DATA", help="a data folder, or a labels table")
    add_json(check)
    check.set_defaults(run=run_check)

    build = actions.add_parser("build", help="write a self-contained TFDS data set, which is valid DATA too")
    build.add_argument("data", type=Path, metavar="DATA", help="a data folder, or a labels table")
    build.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    build.add_argument(
        "--dicom-patient-ids", action="store_true", help="keep the ids in DICOM headers (default: pseudonyms)"
    )
    build.set_defaults(run=run_build)

    preview = actions.add_parser("preview", help="the decoded image at its own size, with gaze drawn on")
    preview.add_argument("image", type=Path, metavar="IMAGE", help="a PNG, JPEG, TIFF or DICOM file")
    preview.add_argument("--out", type=Path, required=True, metavar="PNG", help="the file to write")
    preview.add_argument("--gaze", type=Path, metavar="FILE", help="a fixation table or a heat-map image")
    preview.set_defaults(run=run_preview)

    kvasir = actions.add_parser("kvasir", help="make the benchmark's folder from its two public downloads")
    kvasir.add_argument("images", type=Path, metavar="KVASIR_SEG", help="the folder with images/ and masks/")
    kvasir.add_argument("gaze", type=Path, metavar="GAZE", help="GazeMedSeg's kvasir_fixation.csv")
    kvasir.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    kvasir.set_defaults(run=run_kvasir)

    for action in (check, build, preview):
        action.add_argument("--config", default="vcc_net", help="the preset or file whose data keys apply")
        add_overrides(action)


def run_check(args: argparse.Namespace) -> None:
    from vcc_jax.cases.check_report import check_data, format_check
    from vcc_jax.resolution.loading import load_config

    report = check_data(args.data, load_config(args.config, args.overrides).data)
    if args.json:
        print_json(report)
    else:
        print(format_check(report))
    if errors := report["errors"]:
        first, *others = errors
        raise UserError(f"{first} ({len(others):,} more errors are in the report.)" if others else first)


def run_build(args: argparse.Namespace) -> None:
    from vcc_jax.records.building import build_data
    from vcc_jax.resolution.loading import load_config

    settings = load_config(args.config, args.overrides).data
    print(build_data(args.data, args.out, settings, dicom_patient_ids=args.dicom_patient_ids))


def run_preview(args: argparse.Namespace) -> None:
    from vcc_jax.records.preview import preview_image
    from vcc_jax.resolution.loading import load_config

    preview_image(args.image, args.out, args.gaze, load_config(args.config, args.overrides).data)
    print(args.out)


def run_kvasir(args: argparse.Namespace) -> None:
    from vcc_jax.cases.kvasir import make_kvasir

    print(make_kvasir(args.images, args.gaze, args.out))

"""`vcc demo`."""

import argparse
import shlex
from pathlib import Path

from vcc_jax.cli.commands.evaluate import print_result
from vcc_jax.cli.options import Commands, add_devices, add_json, add_overrides, print_json


def register(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="train and evaluate on synthetic images with synthetic gaze")
    parser.add_argument("--task", default="xray", help="xray (VCC-Net, the default) or fundus (DCAMIL)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/demo-TASK")
    add_devices(parser)
    add_json(parser)
    add_overrides(parser)
    parser.set_defaults(run=run, runs_model=lambda args: True)


def run(args: argparse.Namespace) -> None:
    from vcc_jax.demonstration import demo

    out = args.out or Path("runs", f"demo-{args.task}")
    result = demo(out, args.task, args.overrides, args.devices)
    if args.json:
        print_json(result | {"run": str(out / "run")})
        return
    print_result(result)
    data, run_folder = out / "data", out / "run"
    print(f"\nThe synthetic images and synthetic gaze are in {data}, and the run is in {run_folder}. Next:")
    words = ["vcc", "predict", run_folder, min((data / "images").iterdir())]
    if args.task == "fundus":
        words += ["--gaze", data / "fixations.csv"]
    print("  " + shlex.join(map(str, words)))

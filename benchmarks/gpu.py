"""On one GPU: checks the results, then times VCC-Net beside eager and compiled PyTorch, into build/bench-gpu.json.

Compiling takes most of the time, so all sides first fill their caches at once. They are then timed one by one.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.side_by_side import duel, rival_of
from benchmarks.worker import Ask, Side
from vcc_jax.evaluation.display import format_table
from vcc_jax.files import write_json

CHECKS = ("reference_values", "resuming", "packing")
RIVALS = ("tuned", "compiled")
GOAL = 2.0  # Times the faster of them.


def check(name: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.device_checks", name]
    environment = dict(os.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    return {"passed": False} if done.returncode else json.loads(done.stdout)


def fill_cache(side: Side) -> None:
    # A side may run out of memory beside all the others. It then compiles when it is timed.
    with contextlib.suppress(RuntimeError), side.started() as ask:
        ask("train")


def measure(side: Side, rivals: list[str], rounds: int) -> dict[str, float]:
    sides = [side, *(rival_of(side, name) for name in rivals)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:

        def warm(one: Side) -> Ask:
            ask = stack.enter_context(one.started())
            ask("train")
            return ask

        ours, *others = pool.map(warm, sides)
        duels = {
            name: duel(ours, theirs, "train", rounds) for name, theirs in zip(rivals, others, strict=True)
        }
    closest = min(duels.values(), key=lambda one: one.speedup)
    seconds = {f"{name}_step_s": one.theirs for name, one in duels.items()}
    return {"step_s": closest.ours, **seconds, "train_speedup": closest.speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 64])
    parser.add_argument(
        "--precisions", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"]
    )
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--size", type=int, help="of the images (default: 224)")
    parser.add_argument("--steps", type=int, default=5, help="queued in each turn")
    parser.add_argument("--cpu", action="store_true", help="try the script out without a GPU")
    parser.add_argument("--out", type=Path, default=Path("build/bench-gpu.json"))
    args = parser.parse_args()
    if args.cpu:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="", VCC_KERNELS="plain")
    elif subprocess.run(
        [sys.executable, "-c", "import jax; jax.devices('gpu')"], capture_output=True
    ).returncode:
        raise SystemExit('JAX finds no GPU. Install ".[cuda]", or try the script out with --cpu.')

    started = time.perf_counter()
    sides = {
        f"{precision}, batch {batch}": Side(
            "jax", "vcc_net", batch, args.size, precision == "bfloat16", args.steps
        )
        for precision in args.precisions
        for batch in args.batches
    }
    compiling = [
        *sides.values(),
        *(rival_of(one, "compiled") for one in sides.values() if "compiled" in args.rivals),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        filling = pool.map(fill_cache, compiling)
        result: dict[str, Any] = {"checks": dict(zip(CHECKS, pool.map(check, CHECKS), strict=True))}
        list(filling)
    for name, found in result["checks"].items():
        print(f"{name}: {'passed' if found['passed'] else 'FAILED'} {found}", flush=True)
    write_json(args.out, result)

    rows = [["", "vcc-jax, s", *(f"{name} PyTorch, s" for name in args.rivals), f"ratio (goal: {GOAL:g})"]]
    for name, side in sides.items():
        result[name] = measure(side, args.rivals, rounds=2)
        rows.append([name, *(f"{value:.3f}" for value in result[name].values())])
        write_json(args.out, result | {"total_s": time.perf_counter() - started})
    print(format_table(rows))
    if not all(found["passed"] for found in result["checks"].values()):
        raise SystemExit("A check has failed.")


if __name__ == "__main__":
    main()

"""Times vcc-jax against PyTorch in alternating runs, prints the ratios and writes build/bench.json."""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.worker import MODELS
from vcc_jax.cli.huge_pages import with_huge_pages
from vcc_jax.evaluation.display import format_table
from vcc_jax.files import write_json

ACTIONS = ("train", "predict", "predict_1")
# Each comparison's two sides. Only two are alive at a time, so that they fit in memory.
PAIRS = {
    "eager": ("jax", "torch"),
    "compiled": ("jax", "torch-compiled"),
    "bfloat16": ("jax-bfloat16", "torch-autocast"),
    "remat": ("jax-remat", "torch"),
}


@contextlib.contextmanager
def worker(model: str, side: str, batch: int) -> Iterator[Callable[[str], float]]:
    # Each side gets what its users get by default; for ours, that is what the `vcc` command sets.
    environment = with_huge_pages(os.environ) if side.startswith("jax") else dict(os.environ)
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Both sides share one GPU.
    command = [sys.executable, "-m", "benchmarks.worker", model, side, str(batch)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def ask(action: str) -> float:
            print(action, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"The {side} side of {model} stopped; its error is above.")
            return float(answer)

        yield ask


def turn(ask: Callable[[str], float], action: str) -> float:
    """Times a call that follows another, as in a real run.

    A side's first call after a pause is slow: the other's threads still spin, the caches are cold, and a
    virtual machine has returned the idle side's freed memory to its host.
    """
    ask(action)
    return ask(action)


def compare(model: str, pair: str, batch: int, rounds: int, actions: list[str]) -> dict[str, Any]:
    found: dict[str, dict[str, float]] = {side: {} for side in PAIRS[pair]}
    with contextlib.ExitStack() as stack:
        sides = {side: stack.enter_context(worker(model, side, batch)) for side in found}
        for ask in sides.values():
            ask("memory")  # Both have finished starting.
        for action in actions:
            print(f"{model}, {pair}: {action} (the first run compiles)", file=sys.stderr)
            for side, ask in sides.items():
                found[side][f"first_{action}_s"] = ask(action)
            times = [{side: turn(ask, action) for side, ask in sides.items()} for _ in range(rounds)]
            for side, ask in sides.items():
                found[side][f"{action}_s"] = statistics.median(one[side] for one in times)
                if action == "train":
                    found[side]["peak_memory_gb"] = ask("memory")
    ours, theirs = found.values()
    if pair == "eager" and "train" in actions:
        with worker(model, "jax", batch) as ask:
            ask("memory")
            ours["cached_first_train_s"] = ask("train")
    ratios = {f"{action}_speedup": theirs[f"{action}_s"] / ours[f"{action}_s"] for action in actions}
    if "train" in actions:
        ratios["memory_ratio"] = ours["peak_memory_gb"] / theirs["peak_memory_gb"]
    return ratios | {"batch": batch, "sides": found}


def show(model: str, result: dict[str, Any]) -> None:
    rows = [[model, *result["sides"], "ratio"]]
    ratios = {f"{action}_s": f"{action}_speedup" for action in ACTIONS} | {"peak_memory_gb": "memory_ratio"}
    for key, ratio in ratios.items():
        if ratio in result:
            rows.append(
                [key, *(f"{side[key]:.3f}" for side in result["sides"].values()), f"{result[ratio]:.2f}"]
            )
    for key in ("first_train_s", "cached_first_train_s"):
        if any(times := [side.get(key) for side in result["sides"].values()]):
            rows.append([key, *(f"{one:.1f}" if one else "" for one in times), ""])
    print(format_table(rows) + "\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=["eager"])
    parser.add_argument("--actions", nargs="+", choices=ACTIONS, default=list(ACTIONS))
    parser.add_argument("--batch", type=int, help="default: 8 images, or 4 bags")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    args = parser.parse_args()
    results: dict[str, dict[str, Any]] = {model: {} for model in args.models}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache  # So that the first step is cold.
        for pair, model in itertools.product(args.pairs, args.models):
            result = compare(model, pair, args.batch or MODELS[model][1], args.rounds, args.actions)
            show(model, result)
            results[model] |= result if pair == "eager" else {pair: result}
            write_json(args.out, results)


if __name__ == "__main__":
    main()

"""What a sweep costs besides training, for grids and searches of 250, 500 and 1,000 trivial trials.

Run as `PYTHONPATH=tests python benchmarks/sweep_bookkeeping.py`. Times include the tables and plots.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from support.sweeps import Trivial

from vcc_jax import Range, Study


def measure(count: int, searches: bool) -> float:
    """Seconds of processor time."""
    rates = Range(1e-6, 1.0, log=True) if searches else np.geomspace(1e-6, 1, count)
    study = Study(
        {"net": "vcc_net_small"}, {"train.learning_rate": rates}, budget=count if searches else None
    )
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        Trivial().sweep(study, data=folder, out=Path(folder, "sweep"), workers=0)
        return time.process_time() - start


if __name__ == "__main__":
    measure(2, searches=True)  # Loads the libraries.
    for kind in ("grid", "search"):
        for count in (250, 500, 1000):
            seconds = measure(count, kind == "search")
            print(f"{kind} of {count}: {seconds:.1f} s, {1000 * seconds / count:.1f} ms a trial", flush=True)

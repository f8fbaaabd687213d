"""Time and peak memory of a first build, for a number of images and for ten times as many.

Run as `python benchmarks/data_build.py [COUNT]`. Each build is a new process with an empty cache.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 1024
BUILD = """
import resource, sys, time
import vcc_jax.records.store
from vcc_jax import open_dataset

start, cpu = time.perf_counter(), time.process_time()
count = len(open_dataset(sys.argv[1]))
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
start = time.perf_counter()
open_dataset(sys.argv[1])
again = time.perf_counter() - start
print(f"{count} images: {seconds:.2f} s on {cpu / seconds:.2f} cores, {peak:.0f} MB; again {again:.2f} s")
"""


def write_folder(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir()
    fixations = ["id,x,y"]
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (64, 64), np.uint8))
        coarse.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(folder / f"{number}.jpg", quality=90)
        fixations += [f"{number},{x:.4f},{y:.4f}" for x, y in random.random((40, 2))]
    labels = ["image,label", *(f"{number}.jpg,{number % 2}" for number in range(count))]
    (folder / "labels.csv").write_text("\n".join(labels))
    (folder / "fixations.csv").write_text("\n".join(fixations))


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {size: Path(scratch, str(size)) for size in (count, 10 * count)}
        for size, folder in folders.items():
            write_folder(folder, size)
        for folder in folders.values():
            environment = os.environ | {"VCC_CACHE": f"{folder}-cache"}
            subprocess.run([sys.executable, "-c", BUILD, folder], env=environment, check=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

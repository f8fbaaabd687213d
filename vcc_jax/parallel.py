"""Work on many files at once. Decoders, hashes and NumPy release the GIL, so threads use every core."""

import collections
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_progress(
    function: Callable[[Item], Result], items: Sequence[Item], what: str
) -> Generator[Result, None, None]:
    """Results in order. Only a few wait at any time, so memory does not grow with the items."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting: collections.deque[Future[Result]] = collections.deque()
    bar = tqdm(total=len(items), desc=what, unit=" files", delay=1, disable=None)
    with ThreadPoolExecutor(cores) as pool, bar:
        try:
            for number, item in enumerate(items, 1):
                waiting.append(pool.submit(function, item))
                while len(waiting) > (4 * cores if number < len(items) else 0):
                    yield waiting.popleft().result()
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

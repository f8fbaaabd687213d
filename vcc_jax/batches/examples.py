"""Examples on the host: stacking them, and blank ones for tracing and benchmarks."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vcc_jax.batches.batch import Summary

MIN_FIXATION_ROWS = 256


def fixation_rows(longest: int) -> int:
    """Fixation lists are padded to few distinct lengths, since each length is a compilation."""
    return max(MIN_FIXATION_ROWS, 1 << (longest - 1).bit_length())


def stack(
    examples: Sequence[dict[str, Any]], longest: int | None = None, layout: tuple[int, ...] | None = None
) -> dict[str, Any]:
    """`layout` gives the leading axes. `longest` is the most fixations that any example may have."""
    if "fixations" in examples[0]:
        rows = fixation_rows(longest or max(len(example["fixations"]) for example in examples))
        examples = [
            example
            | {"fixations": np.pad(example["fixations"], ((0, rows - len(example["fixations"])), (0, 0)))}
            for example in examples
        ]
    return jax.tree.map(
        lambda *arrays: np.stack(arrays).reshape(*layout or [len(arrays)], *np.shape(arrays[0])), *examples
    )


def unlabelled(columns: Sequence[str]) -> dict[str, Any]:
    """The fields that come from labels.csv, for an image that has none."""
    return {"label": np.int32(0), "domain": np.int32(0), "columns": dict.fromkeys(columns, np.float32("nan"))}


def blank_record(canvas: tuple[int, int]) -> dict[str, np.ndarray]:
    """Noise with gaze, so that a benchmark meets no ties and no flat map."""
    rng = np.random.default_rng(0)
    return {
        "image": rng.integers(0, 2**16, (*canvas, 3), np.uint16),
        "gaze": rng.random(canvas, np.float32),
        "inside": np.ones(canvas, bool),
        "fixations": rng.random((8, 3), np.float32),
        "has_gaze": np.asarray(True),
    }


def blank_summary(canvas: tuple[int, int], classes: int) -> Summary:
    flat = np.ones(canvas)
    values = np.ones(classes), flat, flat / flat.sum(), np.float64(8), np.float64(1), np.eye(classes)[0]
    return Summary(*values)  # type: ignore[arg-type]

"""Pupil Player's exports: gaze or fixations, in the world camera or on a surface. Their y points up."""

import re
from typing import Any

import numpy as np

from vcc_jax.gaze.trackers.export import Export, is_false, numbers, words
from vcc_jax.gaze.tracks import Recording, Track, runs
from vcc_jax.gaze.units import CAMERA_FRACTIONS, SURFACE_FRACTIONS

LOWEST_CONFIDENCE = 0.6  # Pupil Player's own default.


def recognises(export: Export) -> bool:
    is_pupil_image = export.column("eyeid") and export.column("diameter")  # pupil_positions.csv is no gaze.
    return (
        bool(export.pair("normpos#") or (export.pair("#norm") and export.column("onsu?rf")))
        and not is_pupil_image
    )


def read(export: Export) -> Recording:
    position = export.pair("normpos#", "#norm") or ("norm_pos_x", "norm_pos_y")
    length = export.column("duration")
    clock = export.need(export.column("starttimestamp", "gazetimestamp", "timestamp"), "the time stamp")
    on_surface, identity = export.column("onsu?rf"), export.column("fixationid", "id")
    table = export.table([*position, clock], length, on_surface, identity, "confidence")
    time, x, y = (numbers(table, name) for name in (clock, *position))
    if "confidence" in table:
        x = np.where(numbers(table, "confidence") < LOWEST_CONFIDENCE, np.nan, x)
    surface = re.search(r"_on_surface_(.+)", export.path.stem)
    about: dict[str, Any] = {
        "units": SURFACE_FRACTIONS if on_surface else CAMERA_FRACTIONS,
        "stimulus": surface and surface[1],
    }
    if surface:
        about["reader"] = export.name.rpartition("/")[0] or export.path.resolve().parent.name
    if not length:
        return Recording([Track(time, x, 1 - y, **about)])

    # On a surface, a fixation has a row for each video frame.
    is_on = ~is_false(table, on_surface)
    duration = numbers(table, length) / 1e3
    fixations = runs(words(table, identity), time)
    kept = [
        np.arange(run.start, run.stop)[is_on[run]]
        for run in fixations
        if 2 * is_on[run].sum() >= len(is_on[run])
    ]
    found = np.array([(time[r[0]], x[r].mean(), 1 - y[r].mean(), duration[r[0]]) for r in kept]).reshape(
        -1, 4
    )
    return Recording([Track(*found.T, **about)], outside=len(fixations) - len(kept))

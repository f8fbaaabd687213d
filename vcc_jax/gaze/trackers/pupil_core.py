"""Pupil Player's exports: gaze or fixations, in the world camera or on a surface. Their y points up."""

import re
from dataclasses import replace

import numpy as np

from vcc_jax.gaze.trackers.export import Export, is_false, numbers, words
from vcc_jax.gaze.tracks import Recording, Track, runs
from vcc_jax.gaze.units import CAMERA_FRACTIONS, SURFACE_FRACTIONS

OPTIONS: tuple[str, ...] = ()

LOWEST_CONFIDENCE = 0.6  # Pupil Player's own default.


def recognises(export: Export) -> bool:
    is_pupil_image = export.column("eyeid") and export.column("diameter")  # pupil_positions.csv is no gaze.
    has_gaze = export.pair("normpos#") or (export.pair("#norm") and export.column("onsu?rf"))
    return bool(has_gaze) and not is_pupil_image


def read(export: Export) -> Recording:
    position = export.pair("normpos#", "#norm") or ("norm_pos_x", "norm_pos_y")
    length = export.column("duration")
    clock = export.need(export.column("starttimestamp", "gazetimestamp", "timestamp"), "the time stamp")
    on_surface, identity = export.column("onsu?rf"), export.column("fixationid", "id")
    table = export.table([*position, clock], length, on_surface, identity, "confidence")
    time, x, y = (numbers(table, name) for name in (clock, *position))
    if "confidence" in table:
        x = np.where(numbers(table, "confidence") < LOWEST_CONFIDENCE, np.nan, x)
    samples = Track(time, x, 1 - y, units=SURFACE_FRACTIONS if on_surface else CAMERA_FRACTIONS)
    if surface := re.search(r"_on_surface_(.+)", export.path.stem):
        folder = export.name.rpartition("/")[0] or export.path.resolve().parent.name
        samples = replace(samples, stimulus=surface[1], reader=folder)
    if not length:
        return Recording([samples])

    # On a surface, a fixation has a row for each video frame.
    is_on = ~is_false(table, on_surface)
    duration = numbers(table, length) / 1e3
    fixations = runs(words(table, identity), time)
    kept = []
    for run in fixations:
        if is_on[run].mean() >= 0.5:
            rows = np.arange(run.start, run.stop)[is_on[run]]
            kept.append((time[rows[0]], x[rows].mean(), 1 - y[rows].mean(), duration[rows[0]]))
    time, x, y, duration = np.array(kept).reshape(-1, 4).T
    track = replace(samples, time=time, x=x, y=y, duration=duration)
    return Recording([track], outside=len(fixations) - len(kept))

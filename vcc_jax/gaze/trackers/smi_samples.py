"""SMI's samples: the IDF converter's and BeGaze's `Samples.txt`, and BeGaze's later raw data table."""

import re
from dataclasses import replace

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.gaze.spellings import stated_seconds
from vcc_jax.gaze.trackers.export import Export, is_one_of, numbers, words
from vcc_jax.gaze.trackers.messages import showings_in
from vcc_jax.gaze.trackers.smi_header import screen_of, subject_of
from vcc_jax.gaze.tracks import Recording, Track, mean_of_eyes, one_eye, runs, sample_interval, split

OPTIONS: tuple[str, ...] = ("eye", "stimulus_message")

_EYES = ("left", "right", "binocular")


def _positions(export: Export) -> dict[str, tuple[str, str]]:
    pairs = {eye: export.pair(f"{eye[0]}por#(px)?", f"pointofregard{eye}#(px)?") for eye in _EYES}
    return {eye: pair for eye, pair in pairs.items() if pair}


def recognises(export: Export) -> bool:
    return bool(_positions(export))


def read(export: Export) -> Recording:
    positions = {eye: pair for eye, pair in _positions(export).items() if export.hints.eye in (None, eye)}
    if not positions:
        raise UserError(
            f"{export.path} has no point of regard (POR) for the {export.hints.eye or 'left or right'} eye."
        )
    clock = export.need(export.column("recordingtimems", "time"), "Time")
    labels = {eye: export.column(f"{eye[0]}eventinfo", f"category{eye}") for eye in positions}
    indices = {eye: export.column(f"index{eye}") for eye in positions}
    message = _message_column(export)
    table = export.table(
        [clock, *(name for pair in positions.values() for name in pair)],
        *("Type", "Trial", "Stimulus", "Participant", "Category Group", message),
        *labels.values(),
        *indices.values(),
    )
    time = numbers(table, clock) * (stated_seconds(clock) or 1e-6)
    texts = words(table, message)
    is_message = is_one_of(table, "Type", "msg")
    is_sample = is_one_of(table, "Type", "smp", "") & is_one_of(table, "Category Group", "eye", "")
    messages, message_times = texts[is_message], time[is_message]
    table, time = table.take(is_sample), time[is_sample]

    places = np.array([[numbers(table, name) for name in pair] for pair in positions.values()])
    places = np.where((places == 0).all(1, keepdims=True), np.nan, places)  # SMI writes 0, 0 for lost gaze.
    is_fixation = [is_one_of(table, labels[eye], "fixation", "visual intake") for eye in positions]
    for place, label in zip(places, labels.values(), strict=True):
        place[:, is_one_of(table, label, "blink")] = np.nan
    numbering = [words(table, indices[eye]) for eye in positions]
    has_fixations = np.any(is_fixation)
    stimulus, trial, reader = (words(table, name) for name in ("Stimulus", "Trial", "Participant"))
    by_message = showings_in(export, zip(message_times, messages, strict=True), None)
    screen, subject, has_trials = screen_of(export), subject_of(export), len(runs(trial)) > 1

    recording = Recording([])
    if has_fixations:
        recording.lost = int(np.isnan(places[:, 0]).all(0).sum())
    for rows in runs(reader, trial, stimulus):
        unnamed = f"{export.name} trial {trial[rows.start]}" if has_trials else None
        name = None if export.hints.stimulus_message else stimulus[rows.start]
        x, y = (mean_of_eyes(places[:, axis, rows]) for axis in (0, 1))
        whole = Track(time[rows], x, y, screen=screen, reader=reader[rows.start] or subject)
        if has_fixations:
            eyes = {
                eye: _labelled(whole, places[i, :, rows], is_fixation[i][rows], numbering[i][rows])
                for i, eye in enumerate(positions)
            }
            (whole,) = one_eye(eyes, None)
        during = (s for s in by_message if s.start <= time[rows.stop - 1] and s.end > time[rows.start])
        parts = [whole] if name else split(whole, during)
        recording.tracks += [replace(part, stimulus=name or part.stimulus or unnamed) for part in parts]
    return recording


def _message_column(export: Export) -> str | None:
    """A message's row is short: its text lies under whatever column follows Trial."""
    for line in export.head:
        cells = [cell.strip(' "') for cell in re.split(r"[\t;,|]", line)]
        if "trial" in (keys := [cell.casefold() for cell in cells[:-1]]) and "type" in keys:
            return cells[keys.index("trial") + 1]
    return None


def _labelled(samples: Track, place: np.ndarray, is_fixation: np.ndarray, numbering: np.ndarray) -> Track:
    """Each run of samples that the tracker called a fixation, at their mean position."""
    time, step = samples.time, sample_interval(samples.time)
    usable = is_fixation & np.isfinite(place).all(0)
    pauses = np.cumsum(np.abs(np.diff(time, prepend=time[0])) > 0.1)
    found = []
    for run in runs(is_fixation, numbering, pauses):
        if usable[run].any():
            centre = place[:, run][:, usable[run]].mean(1)
            found.append((time[run.start], *centre, time[run.stop - 1] - time[run.start] + step))
    start, x, y, duration = np.array(found).reshape(-1, 4).T
    return replace(samples, time=start, x=x, y=y, duration=duration)

"""SMI's events: `Events.txt`, with a header for each kind of row, and BeGaze's later event statistics."""

import csv
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from vcc_jax.errors import UserError
from vcc_jax.gaze.trackers.export import Export, is_one_of, numbers, words
from vcc_jax.gaze.trackers.messages import showings_in
from vcc_jax.gaze.trackers.smi_header import screen_of, subject_of
from vcc_jax.gaze.tracks import Recording, Track, one_eye, runs, split
from vcc_jax.tables import Table, column_key, read_text

OPTIONS: tuple[str, ...] = ("eye", "stimulus_message")


def recognises(export: Export) -> bool:
    return bool(export.column("tableheaderforfixations") or export.pair("fixationposition#px"))


def read(export: Export) -> Recording:
    if position := export.pair("fixationposition#px"):
        return _read_statistics(export, position)
    fixations, events = _tables(export)
    eye = np.array([kind.split()[-1] for kind in fixations.text("Event Type")], np.dtypes.StringDType())
    x, y = numbers(fixations, "Location X"), numbers(fixations, "Location Y")
    start, duration = (numbers(fixations, name) / 1e6 for name in ("Start", "Duration"))
    x = np.where((x == 0) & (y == 0), np.nan, x)
    everything = Track(start, x, y, duration, screen=screen_of(export), reader=subject_of(export))
    messages = defaultdict(list)
    for trial, time, text in zip(
        words(events, "Trial"), numbers(events, "Start") / 1e6, events.text("Description"), strict=True
    ):
        messages[trial].append((time, text))

    trials = words(fixations, "Trial")
    tracks: list[Track] = []
    order = np.argsort(trials, kind="stable")
    groups = sorted((order[run] for run in runs(trials[order])), key=lambda rows: rows[0])
    for rows in groups:
        trial = trials[rows[0]]
        otherwise = f"{export.name} trial {trial}"
        if len(groups) == 1:
            otherwise = " ".join(export.setting("Stimulus"))
        showings = showings_in(export, messages[trial], otherwise)
        for track in _one_eye(export, everything, eye, rows):
            tracks += split(track, showings)
    return Recording(tracks)


def _one_eye(export: Export, track: Track, eye: np.ndarray, rows: np.ndarray) -> list[Track]:
    return one_eye({name: track.take(rows[eye[rows] == name]) for name in set(eye[rows])}, export.hints.eye)


def _tables(export: Export) -> tuple[Table, Table]:
    """The rows of fixations and of user events, each under its own header."""
    headers = {"userevent": ["Event Type", "Trial", "Number", "Start", "Description"]}
    rows: dict[str, list[tuple[int, list[str]]]] = {"fixation": [], "userevent": []}
    separator = None
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(export.path)), 1):
        if match := re.match(r'"?event[\s_]type"? *([\t,;|]).*location[\s_]x', line, re.IGNORECASE):
            separator, kind = match[1], "header"
        elif separator and (match := re.match(r'"?(fixation|user ?event)', line, re.IGNORECASE)):
            kind = match[1].lower().replace(" ", "")
        else:
            continue
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
        except csv.Error as error:
            raise UserError(f"{export.path}, line {number}: {error}.") from None
        if kind == "header":
            headers["fixation"] = cells
        else:
            rows[kind].append((number, cells))
    if "fixation" not in headers:
        raise UserError(f"{export.path} has no header for fixations. Export it again with fixation events.")

    def table(kind: str, last_needed: str) -> Table:
        header, keys = headers[kind], [column_key(name) for name in headers[kind]]
        needed = keys.index(last_needed) + 1 if last_needed in keys else 0
        if short := [number for number, cells in rows[kind] if len(cells) < needed]:
            raise UserError(f"{export.path}, line {short[0]}: the row is cut short.")
        padded = [(cells + [""] * len(header))[: len(header)] for _, cells in rows[kind]]
        columns = np.array(padded, np.dtypes.StringDType()).reshape(-1, len(header)).T
        return Table(export.path, tuple(header), tuple(columns), np.array([n for n, _ in rows[kind]], int))

    return table("fixation", "location_y"), table("userevent", "start")


def _read_statistics(export: Export, position: tuple[str, str]) -> Recording:
    length = export.need(export.column("eventdurationms"), "Event Duration [ms]")
    clock = export.column("eventstart(trial|raw)timems")
    table = export.table(
        [*position, length], clock, "Category", "Eye L/R", "Trial", "Stimulus", "Participant"
    )
    table = table.take(is_one_of(table, "Category", "fixation", "visual intake", ""))
    start, x, y, duration = (numbers(table, name) for name in (clock, *position, length))
    everything = Track(start / 1e3, x, y, duration / 1e3)
    reader, trial, stimulus, eye = (words(table, n) for n in ("Participant", "Trial", "Stimulus", "Eye L/R"))
    views = defaultdict(list)
    for row, view in enumerate(zip(reader, trial, stimulus, strict=True)):
        views[view].append(row)
    tracks = []
    for (who, _, what), rows in views.items():
        for track in _one_eye(export, everything, eye, np.array(rows)):
            tracks.append(replace(track, reader=who or None, stimulus=what or None))
    return Recording(tracks)

"""The line that a running sweep shows: trials done, time left, and the best setting so far."""

import itertools
import statistics
from collections.abc import Sequence

from tqdm import tqdm

from vcc_jax.evaluation.display import format_number
from vcc_jax.sweeps.folder import count_states
from vcc_jax.sweeps.results import show_setting
from vcc_jax.sweeps.trials import ENDED, TrialRow
from vcc_jax.training.monitor import Monitor


def _seconds_left(rows: Sequence[TrialRow]) -> float | None:
    """For one worker. A trial is expected to take as long as its method's did, or else as all did."""
    taken: dict[str, list[float]] = {}
    for row in rows:
        if row["state"] in ("finished", "pruned") and "seconds" in row:
            taken.setdefault(row["method"], []).append(row["seconds"])
    if not taken:
        return None
    means = {method: statistics.fmean(seconds) for method, seconds in taken.items()}
    usual = statistics.fmean(means.values())
    return sum(means.get(row["method"], usual) for row in rows if row["state"] not in ENDED)


def _best(rows: Sequence[TrialRow], criterion: Monitor) -> str | None:
    """By the mean over seeds and folds. A setting that lacks some is shown only until one has them all."""
    candidates = []
    for _, group in itertools.groupby(rows, key=lambda row: (row["method"], row["setting"])):
        trials = list(group)
        finished = [row for row in trials if row["state"] == "finished"]
        if scores := [score for row in finished if (score := row["scores"].get(criterion.name)) is not None]:
            mean = statistics.fmean(scores)
            name = f"{finished[0]['method']} {show_setting(finished[0]['values'])}".strip()
            partial = "" if len(finished) == len(trials) else f" in {len(finished)} of {len(trials)} runs"
            text = f"{name}, with validation {criterion.name} {format_number(mean)}{partial}"
            candidates.append((not partial, criterion.merit({criterion.name: mean}), text))
    return max(candidates)[-1] if candidates else None


def status_line(rows: Sequence[TrialRow], criterion: Monitor, workers: int) -> str:
    done = sum(row["state"] in ENDED for row in rows)
    sentences = [f"{done:,} of {len(rows):,} trials are done ({count_states(row['state'] for row in rows)})."]
    if left := _seconds_left(rows):
        sentences.append(f"About {tqdm.format_interval(left / min(workers, len(rows) - done))} left.")
    if best := _best(rows, criterion):
        sentences.append(f"Best so far: {best}.")
    return " ".join(sentences)

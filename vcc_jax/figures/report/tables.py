"""The tables of a report, as rows of plain text below a header."""

from collections.abc import Sequence
from pathlib import PureWindowsPath

from vcc_jax.configuration.keys import flatten, show_value
from vcc_jax.evaluation.comparison.formats import Rows, method_rows, pair_rows, spread_caption
from vcc_jax.evaluation.display import finding_rows, format_number, group_rows, leading_metrics, with_interval
from vcc_jax.figures.report.entries import Entry
from vcc_jax.files import without_folders
from vcc_jax.runs.evaluations import redact_groups
from vcc_jax.scoring.results import ScoredCases
from vcc_jax.sweeps.results import SweepResults, show_setting
from vcc_jax.sweeps.store import SCORES


def _scores(result: ScoredCases, names: Sequence[str]) -> list[str]:
    return [with_interval(result["metrics"][name]) if name in result["metrics"] else "" for name in names]


def overview(entries: Sequence[Entry]) -> Rows:
    """The runs' leading scores, first any that picked a checkpoint. A single run gets a row for each score."""
    results = {entry: entry.evaluation for entry in entries if entry.evaluation}
    picked = [entry.selected_by for entry, own in results.items() if entry.selected_by in own["metrics"]]
    leading = [name for own in results.values() for name in leading_metrics(own)]
    names = list(dict.fromkeys([*picked, *leading]))
    if len(results) == 1:
        ((entry, own),) = results.items()
        return [["score", entry.name], *map(list, zip(names, _scores(own, names), strict=True))]
    rows = [
        [entry.name, f"{own['n']} {own['split']}", *_scores(own, names)] for entry, own in results.items()
    ]
    return [["run", "cases", *names], *rows]


def breakdowns(entry: Entry) -> dict[str, Rows]:
    """The tables of each finding and of each column of `evaluate --by`, by caption."""
    result, tables = entry.evaluation, dict[str, Rows]()
    assert result is not None
    if "findings" in result:
        tables["Each finding"] = finding_rows(result)
    for column, groups in result["by"].items():
        if entry.scored and entry.scored.format_version == 1:  # It may have patients' ids for values.
            groups = redact_groups(groups, entry.predictions.patients)
        tables[f"By {column}"] = group_rows(result | {"by": {column: groups}}, column)
    return tables


def config(entry: Entry) -> Rows:
    record = entry.run.record
    weights = [PureWindowsPath(one.source).name for one in record.pretrained]  # Split at both kinds of slash.
    facts = {"classes": ", ".join(record.classes), "loaded weights": ", ".join(weights) or "none"}
    settings = flatten(record.config)
    if settings["pretrained"]:
        settings["pretrained"] = PureWindowsPath(settings["pretrained"]).name
    facts |= {key: without_folders(show_value(value)) for key, value in settings.items()}
    facts |= {f"version of {name}": version for name, version in record.versions.items()}
    return [["key", "value"], *map(list, facts.items())]


def trials(sweep: SweepResults) -> Rows:
    """A row for each trial, without the errors of failed ones, which may name files and cases."""
    names = list(dict.fromkeys([sweep.deciding_metric, *SCORES]))
    return [["trial", "method", "setting", "seed", "state", *(f"validation {name}" for name in names)]] + [
        [
            *(trial["name"], trial["method"], without_folders(show_setting(trial["values"]))),
            *(str(trial["seed"]), trial["state"]),
            *(format_number(trial.get("scores", {}).get(name), "") for name in names),
        ]
        for trial in sweep.trials
    ]


def conclusions(sweep: SweepResults) -> dict[str, Rows]:
    """The tables of a sweep that has ended, by caption."""
    if sweep.comparison is None:
        return {}
    choices = [[*row[:-1], without_folders(row[-1])] for row in sweep.choice_rows()]
    found = {
        "Settings, chosen on the validation split": choices,
        f"Test scores. {spread_caption(sweep.comparison)}": method_rows(sweep.comparison),
    }
    if len(sweep.chosen) > 1:
        found["Paired tests, Holm-corrected"] = pair_rows(sweep.comparison)
    if sweep.published:
        found["Beside the published figures"] = sweep.published_rows()
    return found

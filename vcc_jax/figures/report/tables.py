"""The tables of a report, as rows of plain text below a header."""

from collections.abc import Sequence
from pathlib import PureWindowsPath

from vcc_jax.configuration.keys import flatten, show_value
from vcc_jax.evaluation.comparison.formats import Rows, method_rows, pair_rows
from vcc_jax.evaluation.display import format_interval, format_number
from vcc_jax.figures.report.entries import Entry
from vcc_jax.runs.evaluations import without_telling_names
from vcc_jax.scoring.results import Estimate, ScoredCases
from vcc_jax.sweeps.portable import without_folders
from vcc_jax.sweeps.results import SweepResults, show_setting
from vcc_jax.sweeps.trials import SCORES

_HEADLINE = ("accuracy", "auc", "f1", "recall", "specificity")


def _headline(result: ScoredCases) -> list[str]:
    def cell(estimate: Estimate) -> str:
        interval = format_interval(estimate).replace(" ", "\N{NO-BREAK SPACE}")
        return f"{format_number(estimate['value'])} ({interval})".removesuffix(" ()")

    return [cell(result["metrics"][name]) for name in _HEADLINE]


def overview(entries: Sequence[Entry]) -> Rows:
    return [["run", "cases", "positive class", *_HEADLINE]] + [
        [entry.name, f"{found['n']} {found['split']}", found["positive_class"] or "none", *_headline(found)]
        for entry in entries
        if (found := entry.evaluation)
    ]


def groups(entry: Entry) -> list[Rows]:
    """The results for each value of a column of `evaluate --by`."""
    assert entry.evaluation is not None
    tables: list[Rows] = []
    for column, own in entry.evaluation["by"].items():
        if entry.scored and entry.scored.format_version == 1:  # It may have patients' ids for values.
            own = without_telling_names(own, entry.predictions.patients)
        rows = [[value or "(empty)", str(group["n"]), *_headline(group)] for value, group in own.items()]
        tables.append([[column, "cases", *_HEADLINE], *rows])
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
    """Without the errors of failed trials, which may name files and cases."""
    return [["trial", "method", "setting", "seed", "state", *(f"validation {name}" for name in SCORES)]] + [
        [
            *(trial["name"], trial["method"], without_folders(show_setting(trial["values"]))),
            *(str(trial["seed"]), trial["state"]),
            *(format_number(trial.get("scores", {}).get(name), "") for name in SCORES),
        ]
        for trial in sweep.trials
    ]


def conclusions(sweep: SweepResults) -> dict[str, Rows]:
    """By caption."""
    if sweep.comparison is None:
        return {}
    choices = [[*row[:-1], without_folders(row[-1])] for row in sweep.choice_rows()]
    found = {
        "Settings, chosen on the validation split": choices,
        "Test scores: mean ± standard deviation over seeds (95% interval)": method_rows(sweep.comparison),
    }
    if len(sweep.chosen) > 1:
        found["Paired tests, Holm-corrected"] = pair_rows(sweep.comparison)
    if sweep.published:
        found["Beside the published figures"] = sweep.published_rows()
    return found

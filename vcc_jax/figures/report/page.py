"""`report`: gathers tables and plots, and fills the page."""

import base64
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure
from tqdm import tqdm

from vcc_jax.charts.plots import metric_name
from vcc_jax.charts.style import styled, to_png, to_svg, wrapped
from vcc_jax.errors import UserError
from vcc_jax.evaluation.comparison.sources import label_of
from vcc_jax.evaluation.display import metric_rows, printable, summary_of
from vcc_jax.figures.report import plots, tables, varied
from vcc_jax.figures.report.entries import Entry, kind_of, read_sources
from vcc_jax.files import local_path, write_atomically
from vcc_jax.runs.run import Run
from vcc_jax.sweeps import plots as sweep_plots
from vcc_jax.sweeps.portable import without_folders
from vcc_jax.sweeps.results import SweepResults

MAX_MISTAKES = 50
_MISTAKES_DPI = 130

Source = str | Path | Run


class Plot(NamedTuple):
    caption: str
    svg: str


@dataclasses.dataclass
class _Gallery:
    """Keeps each plot's SVG under a file name of its own."""

    label: str | None  # Of the evaluations, unless they are plain.
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_scored(self, name: str, caption: str, figure: Figure | None) -> list[Plot]:
        """A plot of evaluations carries their label, since its file is used without the page."""
        if figure is not None and self.label:
            figure.axes[0].set_title(wrapped(self.label, 45, 6), fontsize=7)
        return self.add(name, caption, figure)

    def add(self, name: str, caption: str, figure: Figure | None) -> list[Plot]:
        if figure is None:
            return []
        name = re.sub(r"[^a-z0-9_.-]", "_", name.lower())[:80]
        if name in self.files:
            name += f"_{len(self.files)}"
        self.files[name] = to_svg(figure)
        return [Plot(caption, self.files[name])]


def _shared_plots(entries: Sequence[Entry], sweeps: Sequence[SweepResults], gallery: _Gallery) -> list[Plot]:
    is_binary = all(len(entry.run.record.classes) == 2 for entry in entries)
    roc = "ROC" if is_binary else "ROC; beyond two classes, the mean of each class against the rest"
    stated = "the positive class" if is_binary else "the positive class or, beyond two, the predicted one"
    found = gallery.add_scored("roc", roc, plots.roc(entries))
    found += gallery.add_scored(
        "calibration", f"Calibration of {stated}. Larger dots hold more cases", plots.calibration(entries)
    )
    deciding = [sweep.deciding_metric for sweep in sweeps]
    for metric in dict.fromkeys([*deciding, "accuracy", "auc"]):
        caption = f"Validation {metric_name(metric)}"
        found += gallery.add(f"validation_{metric}", caption, plots.validation(entries, metric))
    metric = sweeps[0].comparison["metric"] if sweeps and sweeps[0].comparison else "accuracy"
    for key, figure in varied.of_runs(entries, metric):
        caption = f"The {metric_name(metric)} against {key}, all else being equal"
        found += gallery.add_scored(f"{metric}_by_{key}", caption, figure)
    return found


def _sweep_section(sweep: SweepResults, gallery: _Gallery) -> dict[str, object]:
    notes = sweep.notes if sweep.chosen or sweep.notes else ["The sweep has not ended: no run is chosen yet."]
    found = []
    if sweep.comparison:
        found += gallery.add("test", sweep_plots.TEST_CAPTION, sweep_plots.scores_on_test(sweep))
    for key in sweep_plots.varied_keys(sweep):
        caption = f"Each finished trial, against {key}; stars were chosen"
        found += gallery.add(f"trials_by_{key}", caption, sweep_plots.trials_against(sweep, [key]))
    return {
        "name": without_folders(sweep.name),
        "description": sweep.description,
        "states": sweep.progress(),
        "tables": tables.conclusions(sweep),
        "trials": tables.trials(sweep),
        "notes": [without_folders(note) for note in notes],
        "plots": found,
    }


def _run_section(entry: Entry, prefix: str, gallery: _Gallery) -> dict[str, object]:
    found = gallery.add_scored(f"{prefix}confusion", "Confusion matrix", plots.confusion(entry))
    found += gallery.add_scored(
        f"{prefix}class_roc", "ROC of each class against the rest", plots.class_roc(entry)
    )
    found += gallery.add(f"{prefix}loss", "Each loss term, before its weight", plots.losses(entry))
    section: dict[str, object] = {
        "name": entry.name,
        "plots": found,
        "config": tables.config(entry),
        "summary": None,
        "why_unscored": entry.why_unscored,
    }
    if result := entry.evaluation:
        how = f"Split: {result['split']}. Checkpoint of step {result['step']}."
        section |= {
            "summary": f"{summary_of(result).rstrip('.')}. {how} {gallery.label or ''}".strip(),
            "metrics": metric_rows(result),
            "groups": tables.groups(entry),
            "notes": result["notes"],
        }
    return section


def _mistakes(entry: Entry, count: int, data: Path | None, trust_code: bool) -> dict[str, object]:
    from vcc_jax.figures.report.mistakes import mistakes_figure, most_confident  # Only these need JAX.

    own, rows = entry.predictions, most_confident(entry, count)
    table = [["id", "label", "predicted", "probability"]]
    for row in rows:
        label, predicted = own.labels[row], own.task.decide(own.probabilities[row])
        probability = f"{own.probabilities[row].max():.3f}"
        table.append([own.ids[row], own.task.name_of(label), own.task.name_of(predicted), probability])
    png = to_png(mistakes_figure(entry, rows, data, trust_code), _MISTAKES_DPI) if rows else b""
    return {"table": table, "png": base64.b64encode(png).decode()}


def _render(**content: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template("report.html").render(content)


def report(
    runs: Source | Sequence[Source],
    *,
    out: str | Path,
    mistakes: int = 0,
    data: str | Path | None = None,
    trust_code: bool = False,
) -> Path:
    """Writes one self-contained page about runs or sweeps, and its plots into <name>_plots beside it.

    The page shows no image and no case's id, unless `mistakes` asks for that many of each run's most
    confident mistakes. Their images come from `data` (default: the folder that was evaluated).
    """
    out, data = local_path(out), local_path(data) if data else None
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{out}: the report is an HTML page, so its name must end in .html.")
    if not 0 <= mistakes <= MAX_MISTAKES:
        raise UserError(f"--mistakes must be from 0 to {MAX_MISTAKES}.")
    entries, sweeps = read_sources(
        [local_path(one) for one in ([runs] if isinstance(runs, Source) else runs)]
    )
    label = label_of(kind_of(entries))
    gallery = _Gallery(label and without_folders(label))
    scored = [entry for entry in entries if entry.evaluation]
    sections, has_images = [], False
    with styled():
        sweep_sections = [_sweep_section(sweep, gallery) for sweep in sweeps]
        shared = _shared_plots(entries, sweeps, gallery)
        for number, entry in enumerate(tqdm(entries, unit="run", disable=None, leave=False, delay=2), 1):
            section = _run_section(entry, f"run{number}_" if len(entries) > 1 else "", gallery)
            found = _mistakes(entry, mistakes, data, trust_code) if mistakes and entry.evaluation else None
            if found and found["png"]:
                has_images = True
            sections.append(section | {"mistakes": found})
    cases = {
        frozenset(entry.predictions.extra.get("image_sha256", entry.predictions.ids)) for entry in scored
    }
    names = [str(section["name"]) for section in sweep_sections or sections]
    page = _render(
        title=", ".join(names) if len(names) <= 3 else f"{len(names)} {'sweeps' if sweeps else 'runs'}",
        overview=tables.overview(scored) if scored else None,
        label=gallery.label,
        cases_differ=len(cases) > 1,
        has_images=has_images,
        sweeps=sweep_sections,
        plots=shared,
        runs=sections,
    )
    for name, svg in gallery.files.items():
        write_atomically(out.with_name(f"{out.stem}_plots") / f"{name}.svg", svg)
    write_atomically(out, page)
    return out

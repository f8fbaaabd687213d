"""A run's most confident mistakes, with overlays. This is the only part of a report that shows images."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vcc_jax.errors import UserError
from vcc_jax.evaluation.display import printable
from vcc_jax.figures.bags import bag_panels
from vcc_jax.figures.explanations import Choices, Explanation, explanations_of
from vcc_jax.figures.maps import image_panel, map_panel, reader_panel
from vcc_jax.figures.panels import Row, grid
from vcc_jax.figures.report.entries import Entry
from vcc_jax.figures.subjects import DataFolder, read_subject
from vcc_jax.inference.predictor import load


def most_confident(entry: Entry, count: int) -> list[int]:
    """Rows of the predictions."""
    own = entry.predictions
    order = np.argsort(-own.scores.max(1), kind="stable")
    is_wrong = ~own.task.is_correct(own.labels, own.probabilities)
    return order[is_wrong[order]][:count].tolist()


def _row(one: Explanation) -> Row:
    panels = [image_panel(one.subject)]
    if one.subject.heat is not None:
        panels.append(reader_panel(one.subject))
    titles = {"attention": "Generated attention", "grad_cam": "Grad-CAM"}
    panels += [map_panel(one, name, title) for name, title in titles.items() if name in one.outputs]
    return Row(printable(one.subject.name), panels + (bag_panels(one) if "windows" in one.outputs else []))


def mistakes_figure(entry: Entry, rows: list[int], data: Path | None, trust_code: bool) -> Figure:
    """`data` defaults to the folder that the run was evaluated on."""
    assert entry.scored is not None
    run, kind, data = entry.run, entry.scored.kind, data or entry.scored.data_folder()
    if not (run.checkpoints / kind.checkpoint).exists():
        raise UserError(f"{run} no longer has the checkpoint that was evaluated. Run `vcc evaluate` again.")
    if data is None or not data.exists():
        missing = "" if data is None else f"{data}: no such data folder. "
        raise UserError(f"{missing}Name the data folder that {run} was evaluated on with --data.")
    overrides = dict(override.split("=", 1) for override in kind.overrides)
    predictor = load(run, overrides, checkpoint=kind.checkpoint, trust_code=trust_code)
    settings = predictor.settings.data
    folder = DataFolder(data, settings, predictor.classes)
    subjects = []
    for row in rows:
        name = entry.predictions.ids[row]
        case = folder.catalogue.find(name)
        if case is None or case.pixels != entry.predictions.extra["image_sha256"][row]:
            raise UserError(f"{data} does not have the image {name!r} that {run} was evaluated on.")
        subjects.append(read_subject(case.image, settings, data=folder))
    found = explanations_of(predictor, entry.name, subjects, kind.gaze, Choices())
    return grid([_row(one) for one in found])

"""Results as text for the terminal."""

import re
from collections.abc import Sequence

from vcc_jax.scoring.results import Estimate, ScoredCases

_MATRIX_UP_TO = 20  # Classes; more do not fit on a line.


def printable(text: str) -> str:
    """Users' names may hold line breaks or escape codes."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns flush left; the first row is the header."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_number(value: float | None, missing: str = "undefined") -> str:
    return missing if value is None else f"{value:z.3f}"


def format_interval(estimate: Estimate) -> str:
    if estimate["low"] is None:
        return ""
    return f"{format_number(estimate['low'])} to {format_number(estimate['high'])}"


def summary_of(result: ScoredCases) -> str:
    summary = f"{result['n']} cases"
    if result["patients"] != result["n"]:
        summary += f" of {result['patients']} patients"
    if result["positive_class"] is None:
        summary += ". Scores of single classes are averaged over the classes."
    else:
        summary += f". Positive class: {result['positive_class']}."
    if result["threshold"] is not None:
        summary += f" Threshold: {result['threshold']:.4g}."
    return summary


def format_result(result: ScoredCases) -> str:
    parts = [printable(summary_of(result)), format_table(metric_rows(result))]
    if len(classes := result["classes"]) <= _MATRIX_UP_TO:
        counts = [
            [name, *map(str, row)] for name, row in zip(classes, result["confusion_matrix"], strict=True)
        ]
        parts.append(format_table([["true \\ predicted", *classes], *counts]))
    if result["notes"]:
        parts.append("\n".join(map(printable, result["notes"])))
    return "\n\n".join(parts)


def metric_rows(result: ScoredCases) -> list[list[str]]:
    """The header, then a row for each metric."""
    majority = result["majority"]
    header = ["metric", "value", "95% interval"]
    if majority:
        header.append(f"always {majority['class']}")
    rows = [[*header, "method"]]
    for name, estimate in result["metrics"].items():
        row = [name, format_number(estimate["value"]), format_interval(estimate)]
        if majority:
            row.append(format_number(majority["metrics"].get(name), missing=""))
        rows.append([*row, estimate.get("method") or estimate.get("reason", "")])
    return rows

"""A comparison as a table for the terminal, Markdown or LaTeX."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vcc_jax.errors import choose
from vcc_jax.evaluation.comparison.results import TEST_TITLES, Comparison
from vcc_jax.evaluation.display import format_number, format_table, printable, with_interval
from vcc_jax.scoring.robust import ROBUST_AUC

Rows = Sequence[Sequence[str]]

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's end, LaTeX would read these two as options.
    "*": "{*}",
    "±": r"$\pm$",
}


def _markdown_text(text: str) -> str:
    # An underscore inside a word starts no emphasis.
    return re.sub(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _markdown_table(rows: Rows) -> str:
    lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _latex_text(text: str) -> str:
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", printable(text).translate(str.maketrans(_LATEX)))


def _latex_table(rows: Rows) -> str:
    header, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])


class _Style(NamedTuple):
    text: Callable[[str], str]
    table: Callable[[Rows], str]


STYLES = {
    "table": _Style(printable, format_table),
    "markdown": _Style(_markdown_text, _markdown_table),
    "latex": _Style(_latex_text, _latex_table),
}


def format_comparison(result: Comparison, style: str = "table") -> str:
    """What `compare` returns, in the style "table", "markdown" or "latex"."""
    text, table = choose(STYLES, style, "format")
    parts = [text(_caption(result)), table(method_rows(result))]
    notes = list(result["notes"])
    if pairs := result["pairs"]:
        legend = "DeLong tests AUC and McNemar accuracy; both take the trained models as given."
        if len(pairs) > 1:
            legend = f"The p-values are Holm-corrected over {len(pairs)} pairs. {legend}"
        parts += [table(pair_rows(result)), text(legend)]
        notes += dict.fromkeys(
            f"No {title} p-value: {pair[test]['reason']}."
            for test, title in TEST_TITLES.items()
            for pair in pairs
            if pair[test]["p"] is None
        )
    if notes:
        parts.append("\n".join(map(text, notes)))
    return "\n\n".join(parts)


def _caption(result: Comparison) -> str:
    caption = " ".join(filter(None, [result.get("label"), str(result["n"]), result["split"], "cases"]))
    if result["patients"] != result["n"]:
        caption += f" of {result['patients']} patients"
    if result["positive_class"] is not None:
        caption += f"; positive class: {result['positive_class']}"
    return f"{caption}. Mean ± standard deviation over seeds (95% interval)."


def method_rows(result: Comparison) -> Rows:
    """The header, then a row of plain text for each method."""
    usual = dict.fromkeys([result["metric"], "auc", ROBUST_AUC, "accuracy", "f1"])
    metrics = [name for name in usual if name in result["methods"][0]["metrics"]]
    rows = [["method", "pretraining", "seeds", *metrics]]
    for method in result["methods"]:
        scores = [with_interval(method["metrics"][name]) for name in metrics]
        rows.append([method["name"], method["pretraining"], str(method["seeds"]), *scores])
    return rows


def pair_rows(result: Comparison) -> Rows:
    """The header, then a row of plain text for each pair."""
    rows = [["A", "B", f"{result['metric']} of A minus B", *(f"{title} p" for title in TEST_TITLES.values())]]
    for pair in result["pairs"]:
        p_values = [_p_value(pair[test]["p_holm"]) for test in TEST_TITLES]
        rows.append([pair["first"], pair["second"], with_interval(pair["difference"]), *p_values])
    return rows


def _p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else format_number(p, "n/a")

"""The look of every figure, and figures as files."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from vcc_jax.evaluation.display import printable
from vcc_jax.files import write_atomically

DPI = 300
# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_STYLE = {
    "text.parse_math": False,  # A $ in a user's name is a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "vcc",  # The same figure gives the same file.
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "savefig.bbox": "tight",
    "savefig.pad_inches": 0.04,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Wraps both drawing and saving. The user's own matplotlib settings neither apply nor change."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # An SVG's viewer has more fonts.
        yield


def wrapped(text: str, width: int, lines: int = 3) -> str:
    """A user's name, cut to fit a label."""
    return textwrap.fill(printable(text), width, max_lines=lines, placeholder="…")


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", dpi=DPI, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Without the prologue and the numbered ids of groups, several can stand in one page.
    return re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])


def to_png(figure: Figure, dpi: int) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=dpi, pil_kwargs={"compress_level": 4})
    return content.getvalue()


def save(figure: Figure, folder: Path, name: str) -> list[Path]:
    png, svg = folder / f"{name}.png", folder / f"{name}.svg"
    write_atomically(png, to_png(figure, DPI))
    write_atomically(svg, to_svg(figure))
    return [png, svg]

"""A report's plots, in the page and as files beside it."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from vcc_jax.charts.style import to_svg, wrapped
from vcc_jax.files import write_atomically

_SIGNATURE = "<!-- vcc report "
_RELEASED_NAME = re.compile(
    r"(run\d+_)?(roc|calibration|confusion|class_roc|loss|test|validation_(auc|accuracy|loss)|\w+_by_[\w.]+)(_\d+)?"
)


class Plot(NamedTuple):
    caption: str
    svg: str


def _signed(name: str, svg: str) -> str:
    """Ends in a hash of its name and content, so that a copy or an edited plot is known to be the user's."""
    return f"{svg}{_SIGNATURE}{hashlib.sha256((name + svg).encode()).hexdigest()} -->\n"


def _is_ours(path: Path, old_page: str) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes().decode(errors="replace")
    unsigned, _, _ = content.rpartition(_SIGNATURE)
    if unsigned:
        return content == _signed(path.stem, unsigned)
    # Version 0.1.0 signed nothing. Its plots stand in its page, letter for letter.
    return bool(_RELEASED_NAME.fullmatch(path.stem)) and f"<figure>{content}<figcaption>" in old_page


@dataclasses.dataclass
class Gallery:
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
        self.files[name] = _signed(name, to_svg(figure))
        return [Plot(caption, self.files[name])]

    def write_beside(self, page: Path) -> None:
        """Removes the plots of the page that is about to be replaced, and no other file."""
        folder = page.with_name(f"{page.stem}_plots")
        old_page = page.read_bytes().decode(errors="replace") if page.is_file() else ""
        for path in folder.glob("*.svg"):
            if _is_ours(path, old_page):
                path.unlink()
        for name, svg in self.files.items():
            write_atomically(folder / f"{name}.svg", svg)

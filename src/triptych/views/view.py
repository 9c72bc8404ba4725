import html
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

from torch import Tensor

from triptych._support import atomic
from triptych.errors import InputError, listing, require
from triptych.inspection.attention import Attention
from triptych.views import figures
from triptych.views.canvas import Picture, as_bytes
from triptych.views.page import page_html

FIGURE_SUFFIXES = (".png", ".svg")


@dataclass(frozen=True, repr=False)
class AttentionView:
    """`triptych.attend` returns this view. In a notebook it shows as the interactive page."""

    attention: Attention
    other: Attention | None = None
    """Holds a second model's attention, which the page shows beside the first."""

    def beside(self, other: Self) -> Self:
        """Returns a view of two models on the same input, such as a variant and its baseline."""
        require(self.other is None and other.other is None, "A page shows two models at most.")
        return type(self)(self.attention, other.attention)

    def by_word(self) -> Self:
        """Returns a view in which each word's pieces are merged."""
        return type(self)(self.attention.by_word(), self.other and self.other.by_word())

    def weights(self, kind: str | None = None) -> Tensor:
        """Returns the (layers, heads, queries, keys) weights."""
        return self.attention.map(kind).weights

    def heatmap(self, kind: str | None = None, layer: int | None = None, head: int | None = None) -> Picture:
        return figures.heatmap(self.attention, kind, layer, head)

    def grid(self, kind: str | None = None) -> Picture:
        return figures.head_grid(self.attention, kind)

    def attributions(self, methods: Sequence[str] | None = None) -> Picture:
        return figures.attributions(self.attention, methods)

    def figure(self) -> Picture:
        """Draws the figure that suits the task: the shaded input for a classifier, and otherwise a heatmap."""
        return self.attributions() if self.attention.wording.shades_input else self.heatmap()

    def save(self, path: str | PathLike[str]) -> None:
        """Saves the page as .html, or `figure` as .png or .svg."""
        path = require_writable(Path(path), ".html", *FIGURE_SUFFIXES)
        if path.suffix.lower() == ".html":
            atomic.write_text(path, page_html(self.attention, self.other))
        else:
            require(self.other is None, "Two models stand side by side only on the page: save a .html.")
            save_figure(self.figure(), path)

    def _repr_html_(self) -> str:
        # In a frame of its own, the page can neither restyle the notebook nor reach into it.
        page = html.escape(page_html(self.attention, self.other))
        frame = (
            'title="Attention" sandbox="allow-scripts allow-downloads" style="width: 100%; height: 860px; border: 0"'
        )
        return f'<iframe {frame} srcdoc="{page}"></iframe>'


def require_writable(path: Path, *suffixes: str) -> Path:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} cannot be written: its name must end in one of {listing(suffixes)}.")
    if not (path.parent.is_dir() and not path.is_dir()):
        raise InputError(f"{path} cannot be written: give a file in a folder that exists.")
    return path


def save_figure(figure: Picture, path: Path) -> None:
    content = as_bytes(figure, path.suffix.lower().removeprefix("."))
    with atomic.replacing(path) as file:
        file.write(content)

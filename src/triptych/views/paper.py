"""Lays out figures at the size that a paper prints them, so that their text is never scaled down.

Everything is placed by hand, in inches from the top left, since matplotlib's layout takes longer than its drawing.
"""

import textwrap
import warnings
from functools import lru_cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from triptych.views.canvas import Picture, plain_text
from triptych.views.scales import Scale

WIDTH, TALLEST = 5.5, 7.6
"""These inches fill a page of NeurIPS or ICLR, and leave room for a caption."""
SIZE, TITLE_SIZE = 7, 8
LINE = 0.125
"""A line of text takes this many inches."""
INK, MUTED = "#1c1f24", "#59616d"


class Sheet(Picture):
    def __init__(self, height: float) -> None:
        super().__init__(figsize=(WIDTH, height))

    def point(self, x: float, y: float) -> tuple[float, float]:
        """Converts inches from the top left to the figure's own coordinates."""
        return x / WIDTH, 1 - y / self.get_figheight()

    def write(self, x: float, y: float, text: str, **style: Any) -> None:
        style = {"fontsize": SIZE, "color": INK, "va": "center", **plain_text(), **style}
        self.text(*self.point(x, y), text, **style)

    def plot_area(self, left: float, top: float, width: float, height: float, x: Scale, y: Scale) -> Axes:
        axes = self.add_axes((*self.point(left, top + height), width / WIDTH, height / self.get_figheight()))
        axes.set(xscale="log" if x.is_log else "linear", yscale="log" if y.is_log else "linear")
        axes.minorticks_off()
        axes.tick_params(labelsize=SIZE, length=2, pad=1.5, width=0.5, colors=MUTED)
        axes.set_xticks(list(x.ticks), list(x.ticks.values()))
        axes.set_yticks(list(y.ticks), list(y.ticks.values()))
        axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high))
        axes.spines[:].set(linewidth=0.5, color=MUTED)
        axes.spines[["top", "right"]].set_visible(False)
        return axes


@lru_cache(maxsize=2000)
def text_width(text: str, size: float = SIZE) -> float:
    """Measures the longest line, in inches."""
    font = FontProperties(family=plain_text()["fontfamily"], size=size)
    with warnings.catch_warnings(action="ignore"):  # Saving reports a missing character.
        widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for line in text.split("\n")]
    return max(widths) / 72


def wrapped(text: str, width: float, size: float = SIZE, most_lines: int | None = None) -> str:
    """Breaks a text into lines of at most `width` inches, and cuts it short only with `most_lines`."""
    text = lines = " ".join(text.split())
    letters = len(text)
    while letters > 2 and (taken := text_width(lines, size)) > width:
        letters = max(2, min(letters - 1, int(1.2 * letters * width / taken)))
        lines = textwrap.fill(text, letters, max_lines=most_lines, placeholder="…")
    return lines


def height_of(text: str) -> float:
    return LINE * (text.count("\n") + 1)

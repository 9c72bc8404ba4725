"""Draws a grid of line plots with one legend, in which a variant looks the same in every panel and figure."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from triptych.views.canvas import Picture, plain_text, shortened

# Okabe and Ito's colours stay distinct for colour-blind readers. Markers and dashes do the same in print.
_COLOURS = ["#000000", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#8a8a8a"]
_DASHES, _MARKERS = ["-", "--", ":", "-."], "os^vDP<>Xph"


class Line(NamedTuple):
    x: list[int]
    y: list[float]
    low: list[float]
    high: list[float]


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    log_x: bool = False
    log_y: bool = False
    mark: int | None = None
    """A dotted line is drawn at this x."""


def curves_figure(panels: Sequence[Panel], labels: Sequence[str]) -> Picture:
    """Draws the panels. A line's style follows from the index of its name in `labels`."""
    columns = next((count for count in (4, 3) if len(panels) % count == 0), min(3, len(panels)))
    rows, styles = math.ceil(len(panels) / columns), {label: _style(place) for place, label in enumerate(labels)}
    drawn = [label for label in labels if any(label in panel.lines for panel in panels)]
    names, width = [shortened(label, 60) for label in drawn], 3.1 * columns + 0.5
    across = max(1, min(len(names), int(width / (0.6 + 0.07 * max(map(len, names))))))
    figure = Picture(figsize=(width, 2.7 * rows + 0.22 * math.ceil(len(names) / across) + 0.2), layout="constrained")
    for number, panel in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, number), panel, styles)
    handles = [Line2D([], [], **styles[label]) for label in drawn]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=across, frameon=False, fontsize=8.5)
    for text in legend.get_texts():
        text.update(plain_text())
    return figure


def _style(place: int) -> dict[str, Any]:
    cycle, colour = divmod(place, len(_COLOURS))
    shape = {"linestyle": _DASHES[cycle % len(_DASHES)], "marker": _MARKERS[place % len(_MARKERS)], "markersize": 3.5}
    return shape | {"color": _COLOURS[colour], "linewidth": 1.2 if place else 2, "zorder": 2 if place else 3}


def _draw(axes: Axes, panel: Panel, styles: dict[str, dict[str, Any]]) -> None:
    for label, line in panel.lines.items():
        axes.plot(line.x, line.y, **styles[label], markevery=max(1, len(line.x) // 12))
        axes.fill_between(line.x, line.low, line.high, color=styles[label]["color"], alpha=0.1, linewidth=0)
    if panel.log_y:
        axes.set_yscale("log")
    if panel.log_x:
        axes.set_xscale("log", base=2)
        places = sorted({x for line in panel.lines.values() for x in line.x})
        axes.set_xticks(places, [f"{x:,}" for x in places])
    if panel.mark:
        axes.axvline(panel.mark, color="0.6", linestyle=":", linewidth=1, zorder=0)
    axes.set_title(panel.title, loc="left", fontweight="bold", fontsize=10, **plain_text())
    axes.set_xlabel(panel.x_label, fontsize=9, **plain_text())
    axes.set_ylabel(panel.y_label, fontsize=9, **plain_text())
    axes.tick_params(which="both", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)

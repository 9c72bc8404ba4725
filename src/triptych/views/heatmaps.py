"""Draws tables with a row for each layer as heatmaps, side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from triptych.views.canvas import Picture, plain_text, shortened

_WIDEST_OF_THREE = 4.5
"""Three heatmaps share a row only if each is at most this many inches wide."""
_MOST_CELLS_WITH_FIGURES, _MOST_NAMED_COLUMNS = 100, 40


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: np.ndarray
    rows: list[str]
    columns: list[str] | None = None
    """Names the columns. By default they are heads, and are numbered."""
    scale: dict[str, Any] = field(default_factory=dict)
    """These arguments for `imshow` set the colour scale."""


def heatmaps(tables: Sequence[Heatmap], title: str = "", spare: int = 0) -> Picture:
    """Draws the tables in a grid, and leaves the figure's first `spare` axes to the caller."""
    count = len(tables) + spare
    rows, columns = np.max([table.values.shape for table in tables], axis=0)
    width = min(6.5, max(3.0, (0.5 if rows * columns <= _MOST_CELLS_WITH_FIGURES else 0.22) * columns + 1.3))
    across = min(count, 2 if count == 4 or width > _WIDEST_OF_THREE else 3)
    down, height = (
        math.ceil(count / across),
        min(6, max(1.2, 0.2 * rows) + 1.0 + 0.9 * any(table.columns for table in tables)),
    )
    figure = Picture(figsize=(max(7, across * width), down * height + 0.4 * bool(title)), layout="constrained")
    places = [figure.add_subplot(down, across, number + 1) for number in range(count)]
    for axes, table in zip(places[spare:], tables, strict=True):
        draw_heatmap(axes, table)
    if title:
        figure.suptitle(title, x=0.005, ha="left", fontsize=10, fontweight="bold", **plain_text())
    return figure


def draw_heatmap(axes: Axes, table: Heatmap) -> None:
    values, count = table.values, table.values.shape[1]
    image = axes.imshow(values, aspect="auto", interpolation="nearest", **table.scale)
    named = range(0, count, math.ceil(count / _MOST_NAMED_COLUMNS))
    if table.columns:
        axes.set_xticks(named, [shortened(table.columns[n], 22) for n in named], rotation=90, **plain_text())
    else:
        axes.set_xticks(named)
        axes.set_xlabel("head", fontsize=8)
    axes.set_yticks(range(len(table.rows)), table.rows)
    axes.set_title(table.title, loc="left", fontweight="bold", fontsize=9.5)
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)
    if values.size > _MOST_CELLS_WITH_FIGURES or count > 10:
        bar = axes.figure.colorbar(image, ax=axes)
        bar.outline.set_visible(False)
        bar.ax.tick_params(length=0, labelsize=8)
        return
    largest = np.abs(np.nan_to_num(values)).max()
    digits = 3 if largest < 0.5 else 2 if largest < 10 else 1
    for row, column in np.argwhere(~np.isnan(values)):
        is_dark = sum(image.to_rgba(values[row, column])[:3]) < 1.5
        style: dict[str, Any] = {"color": "white" if is_dark else "0.15", "fontsize": 7.5}
        axes.text(column, row, f"{values[row, column]:z.{digits}f}", ha="center", va="center", **style)

"""Draws a grid of line plots with one legend, in which a variant looks the same in every panel and figure."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.lines import Line2D

from triptych.views.paper import LINE, MUTED, TITLE_SIZE, WIDTH, Sheet, height_of, text_width, wrapped
from triptych.views.scales import Scale, linear_scale, log_scale

# Okabe and Ito's colours stay distinct for colour-blind readers. Markers and dashes do the same in print.
COLOURS = ["#000000", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#8a8a8a"]
_DASHES, _MARKERS = ["-", "--", ":", "-."], "os^vDP<>Xph"
MOST_BANDS = 5
"""With more lines than this, their bands would hide them."""
_KEY_WIDTH = 0.42


class Line(NamedTuple):
    x: list[float]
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

    @property
    def scales(self) -> tuple[Scale, Scale]:
        xs = [x for line in self.lines.values() for x in line.x]
        ys = [y for line in self.lines.values() for y in (*line.low, *line.high)]
        return log_scale(xs) if self.log_x else linear_scale(xs), log_scale(ys) if self.log_y else linear_scale(ys, 5)


def curves_figure(panels: Sequence[Panel], labels: Sequence[str]) -> Sheet:
    """Draws the panels. A line's style follows from the index of its name in `labels`."""
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    width, height = WIDTH / columns, {1: 2.6, 2: 2.0, 3: 1.65}[columns]
    styles = {label: _style(place) for place, label in enumerate(labels)}
    drawn = [label for label in labels if any(label in panel.lines for panel in panels)]
    names = [wrapped(label, WIDTH - _KEY_WIDTH - 0.1) for label in drawn]
    key_width, key_height = _KEY_WIDTH + max(map(text_width, names)), max(map(height_of, names))
    across, key_top = max(1, int(WIDTH / key_width)), height * math.ceil(len(panels) / columns) + 0.03
    sheet = Sheet(key_top + key_height * math.ceil(len(names) / across) + 0.05)
    for number, panel in enumerate(panels):
        _draw(sheet, width * (number % columns), height * (number // columns), width, height, panel, styles)
    margin = (WIDTH - key_width * min(across, len(names))) / 2
    for number, (label, name) in enumerate(zip(drawn, names, strict=True)):
        x, y = margin + key_width * (number % across), key_top + key_height * (number // across + 0.5)
        points = [sheet.point(x + offset, y) for offset in (0.04, 0.18, 0.32)]
        sheet.add_artist(Line2D(*zip(*points, strict=True), markevery=[1], **styles[label]))
        sheet.write(x + 0.37, y, name)
    return sheet


def _style(place: int) -> dict[str, Any]:
    cycle, colour = divmod(place, len(COLOURS))
    shape = {"linestyle": _DASHES[cycle % len(_DASHES)], "marker": _MARKERS[place % len(_MARKERS)], "markersize": 2.2}
    return shape | {"color": COLOURS[colour], "linewidth": 0.8 if place else 1.3, "zorder": 2 if place else 3}


def _draw(sheet: Sheet, left: float, top: float, width: float, height: float, panel: Panel, styles: dict) -> None:
    x, y = panel.scales
    inset = LINE + 0.1 + max(map(text_width, y.ticks.values()), default=0)
    plot_width, plot_height = width - inset - 0.12, height - 0.55
    axes = sheet.plot_area(left + inset, top + 0.2, plot_width, plot_height, x, y)
    for label, line in panel.lines.items():
        axes.plot(line.x, line.y, **styles[label], markevery=max(1, len(line.x) // 6))
        if len(panel.lines) <= MOST_BANDS:
            axes.fill_between(line.x, line.low, line.high, color=styles[label]["color"], alpha=0.12, linewidth=0)
    if panel.mark:
        axes.axvline(panel.mark, color="0.6", linestyle=":", linewidth=0.8, zorder=0)
    sheet.write(left + 0.03, top + 0.1, wrapped(panel.title, width - 0.06, TITLE_SIZE, 1), fontsize=TITLE_SIZE)
    x_label, y_label = wrapped(panel.x_label, plot_width, most_lines=1), wrapped(panel.y_label, height, most_lines=1)
    sheet.write(left + inset + plot_width / 2, top + height - 0.13, x_label, ha="center", color=MUTED)
    sheet.write(left + 0.08, top + 0.2 + plot_height / 2, y_label, ha="center", rotation=90, color=MUTED)

"""Draws a model's answers, and the results of a study."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from triptych.views.canvas import Picture, as_bytes, plain_text, shortened

_MOST_CLASSES_WITH_COUNTS = 25

_COLOURS = {"better": "#1b7f5c", "worse": "#c2571a", "baseline": "#222222"}
_UNDECIDED = "#5b7391"


def answers_png(details: dict[str, Any], title: str) -> bytes:
    """Draws the confusion matrix or the scatter plot that an evaluation's details hold."""
    if matrix := details.get("confusion_matrix"):
        return confusion_png(np.array(matrix["counts"]), matrix["labels"], title)
    points, figure = details["scatter"], Picture(figsize=(4.5, 4.5))
    axes, name = figure.subplots(), shortened(points["name"], 28)
    axes.scatter(points["expected"], points["predicted"], s=12, alpha=0.4, color=_UNDECIDED, linewidths=0)
    low, high = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    axes.plot([low, high], [low, high], color="0.6", linewidth=1, zorder=0)
    axes.set(xlim=(low, high), ylim=(low, high), aspect="equal", title=title)
    axes.set_xlabel(f"True {name}", **plain_text())
    axes.set_ylabel(f"Predicted {name}", **plain_text())
    axes.spines[["top", "right"]].set_visible(False)
    return as_bytes(figure)


def confusion_png(counts: np.ndarray, names: list[str], title: str) -> bytes:
    """Draws a confusion matrix with true classes in rows. Each row is shaded by shares, so rare classes show too."""
    side = max(3.0, 0.42 * len(names))
    figure = Picture(figsize=(side + 1.5, side))
    axes = figure.subplots()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    labels = [shortened(name, 28) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor", **plain_text())
    axes.set_yticks(range(len(names)), labels, **plain_text())
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    axes.tick_params(length=0)
    axes.spines[:].set_color("0.85")
    if len(names) <= _MOST_CLASSES_WITH_COUNTS:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "0.15"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    figure.colorbar(picture, label="Share of the true class", shrink=0.8).outline.set_visible(False)
    return as_bytes(figure)


class Row(NamedTuple):
    label: str
    values: list[float]
    difference: tuple[float, float | None] | None
    """Holds the difference from the first row, and half of its interval."""
    verdict: str
    note: str = ""
    """This warning is shown under the verdict."""


def intervals_figure(panels: dict[str, list[Row]]) -> Picture:
    """Draws a panel for each title, with every row's values beside the difference that its verdict rests on."""
    heights = [len(rows) + 2.2 for rows in panels.values()]
    figure = Picture(figsize=(8.5, min(200, 0.34 * sum(heights) + 0.3)), layout="constrained")
    grid = figure.subplots(len(panels), 2, squeeze=False, height_ratios=heights, sharey="row")
    for (scores, differences), (title, rows) in zip(grid, panels.items(), strict=True):
        for place, row in enumerate(rows):
            _draw_row(scores, differences, place, row)
        differences.axvline(0, color="0.75", linewidth=1, zorder=0)
        labels = [row.label if len(row.label) <= 48 else f"…{row.label[-47:]}" for row in rows]
        scores.set_yticks(range(len(rows)), labels, **plain_text())
        scores.set_ylim(len(rows) - 0.4, -0.6)
        scores.set_title(title, loc="left", fontweight="bold", fontsize=10, **plain_text())
        for axes in (scores, differences):
            axes.tick_params(axis="y", length=0)
            axes.tick_params(axis="x", labelsize=8.5)
            axes.locator_params(axis="x", nbins=5)
            axes.spines[["top", "right", "left"]].set_visible(False)
    grid[-1, 0].set_xlabel("Mean; a tick for each seed", fontsize=9, color="0.35")
    grid[-1, 1].set_xlabel("Paired difference from the first,\nwith its 95% interval", fontsize=9, color="0.35")
    return figure


def _draw_row(scores: Axes, differences: Axes, place: int, row: Row) -> None:
    colour = _COLOURS.get(row.verdict, _UNDECIDED)
    if row.values:
        scores.plot(sum(row.values) / len(row.values), place, "o", color=colour)
    scores.plot(row.values, [place] * len(row.values), "|", color=colour, markersize=11, alpha=0.6)
    if row.difference:
        differences.errorbar(row.difference[0], place, xerr=row.difference[1], fmt="o", color=colour, capsize=3)
    beside = differences.get_yaxis_transform()
    differences.text(1.03, place, row.verdict, transform=beside, va="center", color=colour)
    differences.text(1.03, place + 0.22, row.note, transform=beside, va="top", color=_COLOURS["worse"], fontsize=6.5)

"""Draws a model's answers."""

from typing import Any

import numpy as np

from triptych.views.canvas import Picture, as_bytes, plain_text, shortened

_MOST_CLASSES_WITH_COUNTS = 25


def answers_png(details: dict[str, Any], title: str) -> bytes:
    """Draws the confusion matrix or the scatter plot that an evaluation's details hold."""
    if matrix := details.get("confusion_matrix"):
        return confusion_png(np.array(matrix["counts"]), matrix["labels"], title)
    points, figure = details["scatter"], Picture(figsize=(4.5, 4.5))
    axes, name = figure.subplots(), shortened(points["name"], 28)
    axes.scatter(points["expected"], points["predicted"], s=12, alpha=0.4, color="#5b7391", linewidths=0)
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

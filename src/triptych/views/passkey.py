"""Draws the passkey test."""

from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from triptych.views.canvas import Picture


def passkey_figure(report: dict[str, Any]) -> Picture:
    """Draws accuracy by length and depth. A line marks where the lengths that the model was trained on end."""
    accuracy, lengths, depths = np.array(report["accuracy"]), report["lengths"], report["depths"]
    size = max(5.5, 2.2 + 0.7 * len(lengths)), max(2.4, 1.3 + 0.4 * len(depths))
    axes = (figure := Picture(figsize=size, layout="constrained")).subplots()
    image = axes.imshow(accuracy, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(accuracy):
        axes.text(column, row, f"{share:.0%}", ha="center", va="center", color="white" if share > 0.55 else "0.15")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel=f"Tokens (the model's own length is {report['trained_length']:,})", ylabel="Text before the key")
    if 0 < (within := sum(length <= report["trained_length"] for length in lengths)) < len(lengths):
        axes.axvline(within - 0.5, color="#c2571a", linestyle="--")
    axes.set_title(
        f"Pass keys found, of {report['samples']:,} in each cell", loc="left", fontweight="bold", fontsize=10
    )
    axes.tick_params(length=0)
    axes.spines[:].set_color("0.85")
    figure.colorbar(image, format=PercentFormatter(1)).outline.set_visible(False)
    return figure

"""Draws the results of the deletion test and of the survey of heads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from triptych.inspection.attention import METHODS
from triptych.inspection.deletion import SHARES
from triptych.inspection.heads import Head
from triptych.views.canvas import Picture
from triptych.views.heatmaps import Heatmap, heatmaps

_LINES = {"attention": "#c2571a", "rollout": "#1b7f5c", "relevance": "#1f5fa8", "random": "0.45"}


def deletion_figure(report: dict[str, dict[str, Any]], unit: str) -> Picture:
    figure = Picture(figsize=(6, 3.6))
    axes = figure.subplots()
    for order, row in report.items():
        style = "--" if order == "random" else "-o"
        label = METHODS.get(order, "Random order")
        axes.plot([0, *SHARES], row["probabilities"], style, color=_LINES[order], markersize=3.5, label=label)
    axes.set(xlabel=f"{unit.capitalize()} removed, the most relevant first", ylim=(0, 1))
    axes.set_ylabel("Probability of the predicted class")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Deletion test: a lower curve is a more faithful method", loc="left", fontweight="bold", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    return figure


def heads_figure(
    heads: Sequence[Head], metric: str, patterns: dict[str, Tensor] | None = None, *, lower_is_better: bool = False
) -> Picture:
    """Draws heatmaps of entropy, distance, the change in `metric` and the patterns, with a row for every layer."""
    layers = list(dict.fromkeys((head.kind, head.layer) for head in heads))
    has_kinds = len({kind for kind, _ in layers}) > 1
    rows = [f"{kind if has_kinds else 'layer'} {layer}" for kind, layer in layers]

    def table(title: str, value: Callable[[Head], float | None], **scale: Any) -> Heatmap:
        values = np.full((len(rows), 1 + max(head.head for head in heads)), np.nan)
        for head in heads:
            values[layers.index((head.kind, head.layer)), head.head] = np.array(value(head), dtype=float)
        return Heatmap(title, values, rows, scale=scale)

    tables = []
    if heads:
        reach = max(1e-9, *(abs(head.change[metric]) for head in heads))
        change = f"Change in {metric.replace('bleu', 'BLEU')} without it"
        colours = "RdBu_r" if lower_is_better else "RdBu"
        tables += [
            table("Entropy (nats)", lambda head: head.entropy, cmap="Blues"),
            table("Mean distance", lambda head: head.distance, cmap="Greens"),
            table(change, lambda head: head.change[metric], cmap=colours, vmin=-reach, vmax=reach),
        ]
    for name, scores in (patterns or {}).items():
        title, names = name.replace("_", " ").capitalize(), [f"layer {layer}" for layer in range(len(scores))]
        tables.append(Heatmap(title, scores.numpy(), names, scale={"cmap": "Purples", "vmin": 0, "vmax": 1}))
    return heatmaps(tables)

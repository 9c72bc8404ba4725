"""Gives the results of `triptych.patch` and `triptych.lens` a figure, which shows in a notebook."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from triptych.inspection.lens import Lens
from triptych.inspection.patching import Patching, Restored
from triptych.views.canvas import Picture, as_bytes, colour_scale, draw_image, plain_text, shortened
from triptych.views.heatmaps import Heatmap, heatmaps

PART_NAMES = {
    "residual_pre": "Residual stream, before the layer",
    "heads": "Heads",
    "attention": "Attention",
    "cross_heads": "Cross-attention heads",
    "cross_attention": "Cross-attention",
    "feedforward": "Feed-forward",
}
_BLUE, _ORANGE, _GREEN = "#1f5fa8", "#c2571a", "#1b7f5c"


@dataclass(frozen=True, repr=False)
class PatchingView(Patching):
    def figure(self) -> Picture:
        """Draws a heatmap for each kind of activation, on a scale of its own."""
        tables = [
            _signed(self.title(name), own.shares.numpy(), own.columns if own.positions else None)
            for name, own in self.restored.items()
        ]
        regions = next((own for own in self.restored.values() if own.positions and self.grid), None)
        title = f"Share restored of {shortened(str(self.contrast), 70)}: from {self.changed:.3g} to {self.clean:.3g}"
        figure = heatmaps(tables, title, spare=regions is not None)
        if regions:
            self._draw_regions(figure.axes[0], regions)
        return figure

    def title(self, name: str) -> str:
        stack, _, part = name.partition(".*.")
        has_stacks = any(not other.startswith(f"{stack}.") for other in self.restored)
        return f"{stack.capitalize()}: {PART_NAMES[part].lower()}" if has_stacks else PART_NAMES[part]

    def _draw_regions(self, axes: Axes, table: Restored) -> None:
        assert self.grid and self.pixels is not None and table.positions
        draw_image(axes, self.pixels, self.grid)
        axes.set_title("The clean image's regions", loc="left", fontweight="bold", fontsize=9.5)
        (height, width), box = self.grid, {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
        first = sum(map(len, table.positions)) - height * width
        for number, places in enumerate(table.positions[first:]):
            rows, columns = np.divmod(np.array(places) - first, width)
            x, y = (columns.mean() + 0.5) / width, (rows.mean() + 0.5) / height
            axes.text(x, y, str(number), ha="center", va="center", fontsize=7, bbox=box)
            axes.axvline(columns.min() / width, color="white", linewidth=0.5)
            axes.axhline(rows.min() / height, color="white", linewidth=0.5)

    def _repr_png_(self) -> bytes:
        return as_bytes(self.figure(), dpi=80)


@dataclass(frozen=True, repr=False)
class LensView(Lens):
    def figure(self) -> Picture:
        """Draws the lens by layer, then the direct shares of sublayers and of heads."""
        tables = [
            _signed(f"Direct share: {PART_NAMES[name].lower()}", own.numpy())
            for name, own in self.shares.items()
            if own.ndim == 2
        ] or [_signed("Direct share: attention", self.shares["attention"].numpy()[:, None], ["all heads"])]
        figure = heatmaps(tables, f"Where {shortened(str(self.contrast), 70)} comes from: {self.total:.3g}", spare=2)
        lens, sublayers = figure.axes[:2]
        layers, unit = self.report()["layers"], self.contrast.answers.unit
        lens.plot([layer[unit] for layer in layers], range(len(layers)), "-o", color=_BLUE, markersize=4)
        names = [f"{layer['after']}: {shortened(layer['leading'][0]['answer'], 14)}" for layer in layers]
        lens.set_yticks(range(len(layers)), names, **plain_text())
        lens.set_xlabel(f"{unit} of {shortened(self.contrast.names[0], 20)}", fontsize=8, **plain_text())
        parts = {name: own.numpy() for name, own in self.shares.items() if own.ndim == 1}
        for place, ((name, own), colour) in enumerate(zip(parts.items(), (_BLUE, _ORANGE, _GREEN), strict=False)):
            height = 0.8 / len(parts)
            rows = np.arange(len(own)) - 0.4 + (place + 0.5) * height
            sublayers.barh(rows, own, height, color=colour, label=PART_NAMES[name])
        sublayers.set_ylabel("layer", fontsize=8)
        sublayers.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        sublayers.legend(frameon=False, fontsize=8)
        for axes, title in ((lens, "Logit lens, and the leading answer"), (sublayers, "Direct share: sublayers")):
            axes.set_title(title, loc="left", fontweight="bold", fontsize=9.5)
            axes.invert_yaxis()
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.tick_params(length=0, labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
        return figure

    def _repr_png_(self) -> bytes:
        return as_bytes(self.figure(), dpi=80)


def _signed(title: str, values: np.ndarray, columns: list[str] | None = None) -> Heatmap:
    scale = colour_scale(max(0.01, float(np.abs(np.nan_to_num(values)).max())), is_signed=True)
    return Heatmap(title, values, [f"layer {layer}" for layer in range(len(values))], columns, scale)

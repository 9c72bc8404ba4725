"""Holds what every figure shares: fonts, saving, and drawing a matrix, shaded text or a shaded image."""

import io
import logging
import math
import re
import warnings
from functools import cache, lru_cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.image import AxesImage
from matplotlib.textpath import text_to_path
from torch import Tensor

from triptych.models.subjects import CUT, Labels

logger = logging.getLogger(__name__)

DPI = 130
_WIDER_FONTS = re.compile(r"Noto Sans( CJK \w+| [A-Z][a-z]+)?|Microsoft YaHei|Nirmala UI|PingFang SC|Arial Unicode MS")
_MOST_FONTS = 40
COLOURS, SIGNED_COLOURS = "Blues", "RdBu"
FONT_SIZE, LINE_HEIGHT = 9, 15.5
"""Both sizes are in points."""
LONGEST_LABEL, MOST_LABELS = 14, 80
_LONGEST_WORD = 40

Placed = tuple[int, str, float, int, float]
"""Holds a token's number and text, and its left edge, line and width."""


class Picture(Figure):
    """This Figure needs no pyplot, even to show in a notebook."""

    def _repr_png_(self) -> bytes:
        return as_bytes(self)


@cache
def plain_text() -> dict[str, Any]:
    """Returns text properties that print `$` literally, and let other scripts use any installed font that has them."""
    installed = sorted({font.name for font in font_manager.fontManager.ttflist if _WIDER_FONTS.fullmatch(font.name)})
    return {"parse_math": False, "fontfamily": ["DejaVu Sans", *installed[:_MOST_FONTS]]}


def as_bytes(figure: Figure, file_type: str = "png", *, dpi: int = DPI, trim: bool = True) -> bytes:
    """Renders a figure as a file's content. Trimming the margins draws it a second time."""
    file = io.BytesIO()
    # Publishers refuse the Type 3 fonts that matplotlib would put in a PDF.
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.simplefilter("always", UserWarning)
        figure.savefig(file, format=file_type, dpi=dpi, bbox_inches="tight" if trim else None)
    if any("missing from" in str(warning.message) for warning in caught):
        _warn_of_fonts()
    return file.getvalue()


@cache
def _warn_of_fonts() -> None:
    logger.warning(
        "A picture has characters that no installed font has. Install Noto Sans for that script, and delete "
        f"{matplotlib.get_cachedir()} so that matplotlib finds it. An HTML page uses the browser's fonts."
    )


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def colour_scale(top: float, *, is_signed: bool) -> dict[str, Any]:
    """Returns the arguments for `imshow` that make positive values blue and negative ones red."""
    return {"cmap": SIGNED_COLOURS if is_signed else COLOURS, "vmin": -top * is_signed, "vmax": top}


def draw_matrix(
    axes: Axes,
    weights: Tensor,
    rows: list[str],
    columns: list[str],
    most_labels: int = MOST_LABELS,
    *,
    scaled_by: list[bool] | None = None,
) -> AxesImage:
    """Draws weights as a heatmap.

    With more than `most_labels` rows or columns, only evenly spaced ones are labelled.
    """
    # Under a causal mask the first row is all in the first column, and most heads rest there, so it sets no scale.
    is_causal = len(weights) > 1 and weights.shape[0] == weights.shape[1] and not weights.triu(1).any()
    counted = weights[:, scaled_by] if scaled_by and any(scaled_by) else weights[:, int(is_causal) :]
    scale = colour_scale(float(counted.abs().max()) or 1, is_signed=bool(weights.min() < 0))
    image = axes.imshow(weights.numpy(), aspect="auto", interpolation="nearest", **scale)
    frame(axes)
    # The labels are plain text, since ticks take several times as long to draw.
    style = {"fontsize": FONT_SIZE - 1, "va": "center", "rotation_mode": "anchor", "color": "0.15", **plain_text()}
    for row in range(0, len(rows), math.ceil(len(rows) / most_labels) or 1):
        axes.text(-0.5, row, f"{shortened(rows[row], LONGEST_LABEL)} ", ha="right", **style)
    for column in range(0, len(columns), math.ceil(len(columns) / most_labels) or 1):
        name = f"{shortened(columns[column], LONGEST_LABEL)} "
        axes.text(column, len(weights) - 0.5, name, ha="right", rotation=90, **style)
    return image


def lay_out(labels: Labels, width: float) -> list[Placed]:
    """Sets the text, without its control tokens, in lines of `width` points."""
    placed: list[Placed] = []
    left, line = 0.0, 0
    for number, label in enumerate(labels.items):
        if label.is_control or not (text := label.piece(label.shared)) or label.text.isspace():
            continue
        size = _width(text := "… " * (label.gap == CUT) + shortened(text, _LONGEST_WORD))
        is_apart = label.gap or labels.items[number - 1].text.isspace()
        left += 0.5 * FONT_SIZE if is_apart and placed else 0
        # An opening bracket goes down with its word, which is taken to be of a usual length.
        overflows = left + size + 6 * FONT_SIZE * (text in "([") > width
        if overflows and left and (text[0].isalnum() or is_apart or left > width):
            left, line = 0.0, line + 1
        placed.append((number, text, left, line, size))
        left += size
    return placed


def text_height(placed: list[Placed]) -> float:
    return LINE_HEIGHT * (placed[-1][3] + 1 if placed else 1)


def draw_text(axes: Axes, placed: list[Placed], shares: Tensor, width: float, height: float) -> None:
    """Draws words shaded by their shares, the largest darkest, on axes of `width` by `height` points."""
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    shown = shares[[number for number, *_ in placed]].clamp(min=0).numpy()
    shades = shown / max(shown.max(initial=0), 1e-30)
    boxes = []
    for (_, text, left, line, size), shade in zip(placed, shades, strict=True):
        top, bottom = line * LINE_HEIGHT + 1, (line + 1) * LINE_HEIGHT - 1
        boxes.append([(left - 1, top), (left + size + 1, top), (left + size + 1, bottom), (left - 1, bottom)])
        colour = "white" if shade > 0.65 else "0.1"
        axes.text(left, bottom - 3.5, text, fontsize=FONT_SIZE, color=colour, **plain_text())
    fills = colormaps[COLOURS](0.9 * shades)
    fills[:, 3] = (8 * shades).clip(max=1)
    axes.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0, clip_on=False), autolim=False)


def draw_image(axes: Axes, pixels: np.ndarray, grid: tuple[int, int], shares: Tensor | None = None) -> None:
    """Draws an image. With `shares`, whose last entries are the patches', it is grey under a heatmap of them."""
    frame(axes)
    picture, extent = np.broadcast_to(pixels.transpose(1, 2, 0), (*pixels.shape[1:], 3)), (0, 1, 1, 0)
    if shares is None:
        axes.imshow(picture, extent=extent, interpolation="nearest")
        return
    axes.imshow(picture.mean(-1), cmap="gray", vmin=0, vmax=255, extent=extent, interpolation="nearest")
    heat = shares[-grid[0] * grid[1] :].view(grid).numpy()
    scale = colour_scale(np.abs(heat).max(), is_signed=True) if heat.min() < 0 else {"cmap": "inferno"}
    axes.imshow(heat, alpha=0.6, extent=extent, interpolation="nearest", **scale)


def frame(axes: Axes) -> None:
    axes.xaxis.set_visible(False)
    axes.yaxis.set_visible(False)
    axes.spines[:].set_color("0.85")


@lru_cache(maxsize=10_000)
def _width(text: str) -> float:
    font = FontProperties(family=plain_text()["fontfamily"], size=FONT_SIZE)
    with warnings.catch_warnings(action="ignore"):  # Saving reports a missing character.
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] + 1

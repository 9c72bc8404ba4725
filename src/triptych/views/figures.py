"""Draws one input's attention, or that of several side by side."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from torch import Tensor

from triptych.errors import listing, require
from triptych.inspection.attention import METHODS, Attention
from triptych.views import canvas
from triptych.views.canvas import Picture, plain_text, shortened

_KINDS = {"encoder": "Encoder self-attention", "decoder": "Decoder self-attention", "cross": "Cross-attention"}
_POINTS = 72
_TEXT_WIDTH, _TITLE_HEIGHT = 520, 26
_CELL_INCHES, _LARGEST_MATRIX = 0.24, 10.0
_MOST_HEADS_IN_GRID = 2000
_KEY: dict[str, Any] = {"fontsize": 8, "color": "0.4", "va": "top"}


def heatmap(
    attention: Attention, kind: str | None = None, layer: int | None = None, head: int | None = None
) -> Picture:
    """Draws where each token looks, one token a row. It averages over the layers or heads if none is chosen."""
    chosen, kind = attention.map(kind).scaled(), kind or next(iter(attention.maps))
    layers = chosen.layers if layer is None else [layer]
    where = f"layer {layers[0]}" if len(layers) == 1 else f"mean of {len(layers)} layers"
    title = f"{_KINDS[kind]}: {where}, {'mean of heads' if head is None else f'head {head}'}"
    in_text = [not label.is_control for label in chosen.keys.items] if kind == "cross" else None
    return matrix(chosen.select(layer, head), chosen.queries.texts, chosen.keys.texts, title, in_text)


def matrix(
    weights: Tensor, rows: list[str], columns: list[str], title: str = "", scaled_by: list[bool] | None = None
) -> Picture:
    """Draws any (queries, keys) weights. `scaled_by` marks the columns that set the colour scale."""
    height, width = (min(_LARGEST_MATRIX, max(1.6, _CELL_INCHES * side)) for side in weights.shape)
    figure = Picture(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1))
    image = canvas.draw_matrix(axes, weights.detach().cpu(), rows, columns, scaled_by=scaled_by)
    is_thinned = max(weights.shape) > canvas.MOST_LABELS
    _title(axes, title + " (not every token is named)" * is_thinned)
    is_signed = image.get_clim()[0] < 0
    beyond = "neither" if weights.abs().max() <= image.get_clim()[1] else "both" if is_signed else "max"
    bar = figure.colorbar(image, cax=figure.add_axes((1 + 0.12 / width, 0, 0.1 / width, 1)), extend=beyond)
    bar.set_label("Signed share of the row" if is_signed else "Share of the row's attention", fontsize=8, color="0.3")
    bar.ax.tick_params(labelsize=8, length=0, colors="0.3")
    bar.outline.set_visible(False)
    return figure


def head_grid(attention: Attention, kind: str | None = None) -> Picture:
    """Draws every head of every kept layer on its own scale.

    On an image, it shows where CLS or the mean patch looks.
    """
    chosen, kind = attention.map(kind).scaled(), kind or next(iter(attention.maps))
    layers, heads = chosen.weights.shape[:2]
    require(layers * heads <= _MOST_HEADS_IN_GRID, f"A grid holds up to {_MOST_HEADS_IN_GRID:,} heads: use --layers.")
    side = max(0.75, min(1.5, 7 / heads))
    figure = Picture(figsize=(side * heads, side * layers))
    grid = figure.subplots(layers, heads, squeeze=False)
    figure.subplots_adjust(0, 0, 1, 1, wspace=0.07, hspace=0.07)
    has_cls = chosen.queries.items[0].text == "[CLS]"
    for row, layer in enumerate(chosen.layers):
        for head, axes in enumerate(grid[row]):
            weights = chosen.weights[row, head]
            if attention.grid and attention.pixels is not None:
                canvas.draw_image(axes, attention.pixels, attention.grid, weights[0] if has_cls else weights.mean(0))
            else:
                canvas.draw_matrix(axes, weights, [], [])
        grid[row, 0].text(-0.08, 0.5, f"layer {layer}", transform=grid[row, 0].transAxes, ha="right", fontsize=8)
    for head, axes in enumerate(grid[0]):
        axes.set_title(f"head {head}", fontsize=8, pad=4)
    what = "each row is where a token looks"
    if attention.grid:
        what = f"where {'CLS' if has_cls else 'the average patch'} looks"
    what += ". Red is negative" * bool(chosen.weights.min() < 0)
    figure.text(0, 1 + 0.3 / (side * layers), f"{_KINDS[kind]}: {what}", fontsize=10, fontweight="bold")
    return figure


def attributions(attention: Attention, methods: Sequence[str] | None = None) -> Picture:
    """Draws the document, prompt or image, shaded by each token's share in the prediction, once for each method."""
    known = list(attention.attributions)
    require(known, "A translation is no single prediction, so nothing is attributed: draw its heatmap.")
    methods = methods or known
    require(set(methods) <= set(known), f"The methods here are {listing(known)}, and not {listing(methods)}.")
    if attention.grid and attention.pixels is not None:
        figure = Picture(figsize=(2.6 * (len(methods) + 1), 2.5))
        first, *others = figure.subplots(1, len(methods) + 1)
        figure.subplots_adjust(0, 0, 1, 1, wspace=0.04)
        canvas.draw_image(first, attention.pixels, attention.grid)
        _title(first, "Image", bold=False)
        figure.text(0, 1.14, _one_line(attention.prediction, 80), fontsize=11, fontweight="bold", **plain_text())
        for axes, method in zip(others, methods, strict=True):
            canvas.draw_image(axes, attention.pixels, attention.grid, attention.attributions[method])
            _title(axes, METHODS[method], bold=False)
        figure.text(1, -0.03, "Brighter patches have the larger share.", ha="right", **_KEY)
        return figure
    words = attention.by_word()
    placed = canvas.lay_out(words.map().keys, _TEXT_WIDTH)
    height = canvas.text_height(placed)
    total = len(methods) * (height + _TITLE_HEIGHT) + _TITLE_HEIGHT * 0.7
    figure = Picture(figsize=(_TEXT_WIDTH / _POINTS, total / _POINTS))
    for place, method in enumerate(reversed(methods)):
        axes = figure.add_axes((0, place * (height + _TITLE_HEIGHT) / total, 1, height / total))
        canvas.draw_text(axes, placed, words.attributions[method], _TEXT_WIDTH, height)
        _title(axes, METHODS[method], bold=False)
    figure.text(0, 1, _one_line(attention.prediction, 80), va="top", fontsize=11, fontweight="bold", **plain_text())
    whose = attention.wording.explained
    figure.text(0, -8 / total, f"Darker words have the larger share in {whose}.", **_KEY)
    return figure


def side_by_side(attentions: Sequence[Attention], titles: Sequence[str], caption: str, most_words: int = 70) -> Picture:
    """Draws a panel for each input, of any task, with its alignment or last attribution.

    The figure needs no trimming.
    """
    side, gap, top, bottom, labelled = 230, 18, 30, 28, 58
    inputs = [attention.by_word() for attention in attentions]
    texts = {
        place: [
            p for p in canvas.lay_out(each.map().keys, side)[:most_words] if (p[3] + 1) * canvas.LINE_HEIGHT <= side
        ]
        for place, each in enumerate(inputs)
        if each.attributions and not each.grid
    }
    matrices = [side for each in inputs if not each.attributions]
    tall = max(
        [*map(canvas.text_height, texts.values()), *matrices, *(side - labelled for each in inputs if each.grid)]
    )
    width, height = len(inputs) * (side + gap) + gap, tall + top + bottom
    figure = Picture(figsize=(width / _POINTS, height / _POINTS))
    for place, (each, title) in enumerate(zip(inputs, titles, strict=True)):
        left, margin = gap + place * (side + gap), 0 if place in texts else labelled
        own = tall if place in texts else side - labelled
        box = (left + margin) / width, (bottom + tall - own) / height, (side - margin) / width, own / height
        axes, chosen = figure.add_axes(box), each.map()
        if place in texts:
            canvas.draw_text(axes, texts[place], list(each.attributions.values())[-1], side, tall)
        elif each.grid and each.pixels is not None:
            canvas.draw_image(axes, each.pixels, each.grid, list(each.attributions.values())[-1])
            canvas.draw_image(axes.inset_axes((-0.335, 0.69, 0.31, 0.31)), each.pixels, each.grid)
        else:
            canvas.draw_matrix(axes, chosen.scaled().select(), chosen.queries.texts, chosen.keys.texts, most_labels=22)
        figure.text(left / width, 1 - (top - 9) / height, _one_line(title, 42), fontsize=9, **plain_text())
    figure.text(gap / width, 9 / height, caption, fontsize=8, color="0.4")
    return figure


def _title(axes: Axes, text: str, *, bold: bool = True) -> None:
    style: dict[str, Any]
    style = {"fontweight": "bold", "fontsize": 10} if bold else {"color": "0.35", "fontsize": 9}
    axes.set_title(text, loc="left", pad=6, **style, **plain_text())


def _one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)

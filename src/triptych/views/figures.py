"""Figures of one input's attention, and of several side by side."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from torch import Tensor

from triptych.errors import listing, require
from triptych.inspection.attention import Attention
from triptych.inspection.attribution import METHODS
from triptych.views import panels
from triptych.views.canvas import Picture, plain_text, shortened

_KINDS = {"encoder": "Encoder self-attention", "decoder": "Decoder self-attention", "cross": "Cross-attention"}
_POINTS = 72
_TEXT_WIDTH, _TITLE_HEIGHT = 520, 26
_CELL_INCHES, _LARGEST_MATRIX = 0.24, 10.0
_MOST_HEADS_IN_GRID = 2000


def heatmap(
    attention: Attention, kind: str | None = None, layer: int | None = None, head: int | None = None
) -> Picture:
    """Each row is a token, and shows where it looks. Whichever of `layer` and `head` is not given is averaged over."""
    chosen, kind = attention.map(kind), kind or next(iter(attention.maps))
    layers = chosen.layers if layer is None else [layer]
    where = f"layer {layers[0]}" if len(layers) == 1 else f"mean of {len(layers)} layers"
    title = f"{_KINDS[kind]}: {where}, {'mean of heads' if head is None else f'head {head}'}"
    return matrix(chosen.select(layer, head), chosen.queries.texts, chosen.keys.texts, title)


def matrix(weights: Tensor, rows: list[str], columns: list[str], title: str = "") -> Picture:
    """Any (queries, keys) weights."""
    height, width = (min(_LARGEST_MATRIX, max(1.6, _CELL_INCHES * side)) for side in weights.shape)
    figure = Picture(figsize=(width, height))
    image = panels.draw_matrix(axes := figure.add_axes((0, 0, 1, 1)), weights.detach().cpu(), rows, columns)
    _title(axes, title)
    bar = figure.colorbar(image, cax=figure.add_axes((1 + 0.12 / width, 0, 0.1 / width, 1)))
    bar.set_label("Share of the row's attention", fontsize=8, color="0.3")
    bar.ax.tick_params(labelsize=8, length=0, colors="0.3")
    bar.outline.set_visible(False)
    return figure


def head_grid(attention: Attention, kind: str | None = None) -> Picture:
    """Every head of every kept layer, each on its own scale. For an image, where CLS or the average patch looks."""
    chosen, kind = attention.map(kind), kind or next(iter(attention.maps))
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
                panels.draw_image(axes, attention.pixels, attention.grid, weights[0] if has_cls else weights.mean(0))
            else:
                panels.draw_matrix(axes, weights, [], [])
        grid[row, 0].text(-0.08, 0.5, f"layer {layer}", transform=grid[row, 0].transAxes, ha="right", fontsize=8)
    for head, axes in enumerate(grid[0]):
        axes.set_title(f"head {head}", fontsize=8, pad=4)
    what = "each row is where a token looks"
    if attention.grid:
        what = f"where {'CLS' if has_cls else 'the average patch'} looks"
    figure.text(0, 1 + 0.3 / (side * layers), f"{_KINDS[kind]}: {what}", fontsize=10, fontweight="bold")
    return figure


def attributions(attention: Attention, methods: Sequence[str] | None = None) -> Picture:
    """The document, prompt or image, shaded by each token's share in the prediction, once for each method."""
    known = list(attention.attributions)
    require(known, "A translation is no single prediction, so nothing is attributed: draw its heatmap.")
    methods = methods or known
    require(set(methods) <= set(known), f"The methods here are {listing(known)}, and not {listing(methods)}.")
    if attention.grid and attention.pixels is not None:
        figure = Picture(figsize=(2.6 * (len(methods) + 1), 2.5))
        first, *others = figure.subplots(1, len(methods) + 1)
        figure.subplots_adjust(0, 0, 1, 1, wspace=0.04)
        panels.draw_image(first, attention.pixels, attention.grid)
        _title(first, "Image", bold=False)
        figure.text(0, 1.14, _one_line(attention.prediction, 80), fontsize=11, fontweight="bold", **plain_text())
        for axes, method in zip(others, methods, strict=True):
            panels.draw_image(axes, attention.pixels, attention.grid, attention.attributions[method])
            _title(axes, METHODS[method], bold=False)
        return figure
    words = attention.by_word()
    placed = panels.lay_out(words.map().keys, _TEXT_WIDTH)
    height = panels.text_height(placed)
    total = len(methods) * (height + _TITLE_HEIGHT) + _TITLE_HEIGHT * 0.7
    figure = Picture(figsize=(_TEXT_WIDTH / _POINTS, total / _POINTS))
    for place, method in enumerate(reversed(methods)):
        axes = figure.add_axes((0, place * (height + _TITLE_HEIGHT) / total, 1, height / total))
        panels.draw_text(axes, placed, words.attributions[method], _TEXT_WIDTH, height)
        _title(axes, METHODS[method], bold=False)
    figure.text(0, 1, _one_line(attention.prediction, 80), va="top", fontsize=11, fontweight="bold", **plain_text())
    return figure


def side_by_side(attentions: Sequence[Attention], titles: Sequence[str] | None = None, most_words: int = 70) -> Picture:
    """One square for each input, of any tasks: its alignment, or its best attribution. It needs no trimming."""
    side, gap, top, labelled = 230, 18, 30, 58
    width, height = len(attentions) * (side + gap) + gap, side + top + gap / 2
    figure = Picture(figsize=(width / _POINTS, height / _POINTS))
    for place, attention in enumerate(attentions):
        words, left = attention.by_word(), gap + place * (side + gap)
        margin = 0 if words.attributions else labelled
        box = (left + margin) / width, (gap / 2 + margin) / height, (side - margin) / width, (side - margin) / height
        axes, chosen = figure.add_axes(box), words.map()
        if not words.attributions:
            panels.draw_matrix(axes, chosen.select(), chosen.queries.texts, chosen.keys.texts, most_labels=22)
        elif words.grid and words.pixels is not None:
            panels.draw_image(axes, words.pixels, words.grid, list(words.attributions.values())[-1])
        else:
            placed = [p for p in panels.lay_out(chosen.keys, side) if (p[3] + 1) * panels.LINE_HEIGHT <= side]
            panels.draw_text(axes, placed[:most_words], list(words.attributions.values())[-1], side, side)
        title = _one_line(titles[place] if titles else attention.prediction, 38)
        figure.text(left / width, 1 - (top - 9) / height, title, fontsize=9.5, fontweight="bold", **plain_text())
    return figure


def _title(axes: Axes, text: str, *, bold: bool = True) -> None:
    style = {"fontweight": "bold", "fontsize": 10} if bold else {"color": "0.35", "fontsize": 9}
    axes.set_title(text, loc="left", pad=6, **style, **plain_text())


def _one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)

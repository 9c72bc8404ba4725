"""Draws how variants differ from a baseline: as intervals beside their seeds, or as a grid of verdicts."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from triptych.views.paper import INK, LINE, MUTED, TITLE_SIZE, WIDTH, Sheet, height_of, text_width, wrapped
from triptych.views.scales import Scale

_INKS = {"better": "#0b6b4f", "worse": "#a8400c", "equivalent": "#35598f", "baseline": INK}
_FILLS = {"better": "#c9ecdd", "worse": "#fbdcc8", "equivalent": "#e3eaf6", "baseline": "#ffffff"}
_WIDEST_NAME, _VERDICT_WIDTH = 1.5, 1.25
_ABOVE_ROWS, _BELOW_ROWS = 0.2, 0.36


class Row(NamedTuple):
    label: str
    values: list[float]
    difference: tuple[float, float | None] | None
    """Holds the difference from the baseline, and half of its interval."""
    verdict: str
    text: str
    """Says the verdict in a few characters."""


class Band(NamedTuple):
    """Holds the rows of one score."""

    title: str
    rows: list[Row]
    score_label: str
    scores: Scale
    difference_label: str
    differences: Scale
    margin: float


class Heading(NamedTuple):
    task: str
    metric: str
    length: str


Grid = dict[Heading, list[Row]]


def intervals_height(bands: Sequence[Band]) -> float:
    return sum(_ABOVE_ROWS + _row_height(band.rows) * len(band.rows) + _BELOW_ROWS for band in bands)


def intervals_figure(bands: Sequence[Band]) -> Sheet:
    """Draws every row's seeds beside the difference that its verdict rests on."""
    sheet, top = Sheet(intervals_height(bands)), 0.0
    left = 0.12 + max(text_width(_name(row)) for band in bands for row in band.rows)
    width = (WIDTH - left - _VERDICT_WIDTH - 0.25) / 2
    for band in bands:
        sheet.write(0.02, top + 0.1, wrapped(band.title, WIDTH - 0.05, TITLE_SIZE, 1), fontsize=TITLE_SIZE)
        top, step = top + _ABOVE_ROWS, _row_height(band.rows)
        height, places = step * len(band.rows), Scale(len(band.rows) - 0.5, -0.5, {})
        scores = sheet.plot_area(left, top, width, height, band.scores, places)
        differences = sheet.plot_area(left + width + 0.2, top, width, height, band.differences, places)
        for axes, label, x in (
            (scores, band.score_label, left),
            (differences, band.difference_label, left + width + 0.2),
        ):
            axes.spines["left"].set_visible(False)
            axes.hlines(range(len(band.rows)), *axes.get_xlim(), color="0.92", linewidth=0.4, zorder=0)
            label = wrapped(label, width + 0.15, most_lines=1)
            sheet.write(x + width / 2, top + height + 0.22, label, ha="center", color=MUTED)
        differences.axvspan(-band.margin, band.margin, color=_FILLS["equivalent"], linewidth=0, zorder=0)
        differences.axvline(0, color="0.5", linewidth=0.5, zorder=1)
        for place, row in enumerate(band.rows):
            _draw_row(scores, differences, band, place, row)
            y, text = top + step * (place + 0.5), wrapped(row.text, _VERDICT_WIDTH - 0.05, most_lines=1)
            sheet.write(left - 0.08, y, _name(row), ha="right")
            sheet.write(WIDTH - _VERDICT_WIDTH + 0.02, y, text, color=_INKS.get(row.verdict, MUTED))
        top += height + _BELOW_ROWS
    return sheet


def _draw_row(scores: Axes, differences: Axes, band: Band, place: int, row: Row) -> None:
    colour = _INKS.get(row.verdict, MUTED)
    if row.values:
        scores.plot(row.values, [place] * len(row.values), "|", color=colour, markersize=5.5, mew=0.5, alpha=0.7)
        _draw_point(scores, band.scores, sum(row.values) / len(row.values), place, colour)
    if row.difference:
        mean, half_width = row.difference
        if half_width:
            differences.plot([mean - half_width, mean + half_width], [place] * 2, color=colour, linewidth=1)
        _draw_point(differences, band.differences, mean, place, colour)


def _draw_point(axes: Axes, scale: Scale, value: float, place: int, colour: str) -> None:
    marker = "<" if value < scale.low else ">" if value > scale.high else "o"
    axes.plot(scale.clipped(value), place, marker, color=colour, markersize=2.8, clip_on=False)


def grid_figure(grids: Sequence[Grid], key: str) -> Sheet:
    """Draws each grid under the one before, with a row for each variant and a column for each score."""
    rows, key = [next(iter(grid.values())) for grid in grids], wrapped(key, WIDTH - 0.1)
    left = 0.1 + max(text_width(_name(row)) for own in rows for row in own)
    edges = [_column_edges(grid, left) for grid in grids]
    headers = [_header(list(grid), own) for grid, own in zip(grids, edges, strict=True)]
    header_height = sum(max(map(height_of, line.values())) for header in headers for line in header)
    sheet = Sheet(header_height + sum(_row_height(own) * len(own) + 0.15 for own in rows) + height_of(key) + 0.05)
    top = 0.03
    for grid, header, own in zip(grids, headers, edges, strict=True):
        for line in header:
            for x, text in line.items():
                sheet.write(x, top, text, ha="center", va="top", color=INK if line is header[0] else MUTED)
            top += max(map(height_of, line.values()))
        top = _draw_cells(sheet, grid, own, top + 0.02) + 0.13
    sheet.write(0.03, top, key, va="top", color=MUTED)
    return sheet


def _column_edges(grid: Grid, left: float) -> list[float]:
    """Shares the width among the columns, by their cells and the longest words of their headings."""
    spans = Counter(heading.task for heading in grid)
    needs = [
        0.06
        + max(*(text_width(row.text) for row in rows), *(text_width(word) / spans[task] for word in task.split()), 0.4)
        for (task, _, _), rows in grid.items()
    ]
    stretch = min(1.5, (WIDTH - left - 0.02) / sum(needs))
    return list(itertools.accumulate((stretch * need for need in needs), initial=left))


def _header(headings: list[Heading], edges: list[float]) -> list[dict[float, str]]:
    """Gives each line's texts by their centres. Neighbours share what they have in common."""
    lines = []
    for depth in range(len(Heading._fields)):
        line, start = {}, 0
        for shared, group in itertools.groupby(heading[: depth + 1] for heading in headings):
            left, right = edges[start], edges[start := start + len(list(group))]
            line[(left + right) / 2] = wrapped(shared[-1], right - left)
        lines.append(line)
    return [line for line in lines if any(line.values())]


def _draw_cells(sheet: Sheet, grid: Grid, edges: list[float], top: float) -> float:
    """Draws the names and the cells, and returns their lower edge."""
    named, boxes, fills = next(iter(grid.values())), [], []
    step = _row_height(named)
    for place, row in enumerate(named):
        sheet.write(edges[0] - 0.06, top + step * (place + 0.5), _name(row), ha="right")
    for (left, right), column in zip(itertools.pairwise(edges), grid.values(), strict=True):
        for place, row in enumerate(column):
            y, colour = top + step * place, _INKS.get(row.verdict, MUTED)
            sheet.write((left + right) / 2, y + step * 0.54, row.text, ha="center", color=colour)
            boxes.append([sheet.point(*at) for at in ((left, y), (right, y), (right, y + step), (left, y + step))])
            fills.append(_FILLS.get(row.verdict, "#f7f7f7"))
    sheet.add_artist(PolyCollection(boxes, facecolors=fills, edgecolors="white", linewidths=0.8, zorder=0))
    return top + step * len(named)


def _name(row: Row) -> str:
    return wrapped(row.label, _WIDEST_NAME)


def _row_height(rows: list[Row]) -> float:
    return max(height_of(_name(row)) for row in rows) + (LINE / 2 if len(rows) < 8 else 0)

"""Makes a report's figures for a paper, each with its caption."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from triptych.studies.comparisons import Comparison
from triptych.studies.report.columns import MARKS, Column, by_task, in_groups
from triptych.studies.report.curves import Curves
from triptych.studies.report.tables import marks_key, verdict_key
from triptych.studies.report.wording import NO_VERDICT, intervals_key, seeds_of
from triptych.views.canvas import Picture
from triptych.views.curves import curves_figure
from triptych.views.differences import Band, Grid, Heading, Row, grid_figure, intervals_figure, intervals_height
from triptych.views.paper import TALLEST

_GRID_COLUMNS = 7


class Figure(NamedTuple):
    caption: str
    """Its first sentence is the figure's title."""
    picture: Picture


def study_figures(columns: Sequence[Column], curves: Mapping[str, Curves], labels: Sequence[str]) -> dict[str, Figure]:
    """Draws the verdicts, as intervals if those fit on a page and otherwise as a grid, and then the curves."""
    if intervals_height(list(map(_band, columns))) <= TALLEST or len(columns) == 1:
        first = _intervals("The verdicts", columns)
    else:
        caption = f"The verdicts. The first row is the mean {_basis(columns)}, and the others are differences from it."
        grids = [_grid(group, labels) for group in in_groups(columns, _GRID_COLUMNS)]
        first = Figure(caption, grid_figure(grids, verdict_key(columns) + marks_key(columns)))
    drawn = {
        name: Figure(f"{own.title}. {own.caption}", curves_figure(own.panels, labels)) for name, own in curves.items()
    }
    return {"": first} | drawn


def task_figures(columns: Sequence[Column]) -> dict[str, Figure]:
    """Draws each task alone, unless it is the study's only one."""
    tasks, figures = by_task(columns), dict[str, Figure]()
    for own in tasks if len(tasks) > 1 else []:
        figures[slug(f"task {own[0].task.config}", figures)] = _intervals(own[0].title, own)
    return {f"-{name}": figure for name, figure in figures.items()}


def slug(name: str, taken: Collection[str] = ()) -> str:
    """Makes a name that is safe in a file's name and in LaTeX."""
    found = "-".join(re.findall("[a-z0-9]+", name.lower()))
    return slug(f"{found} {len(taken)}", taken) if found in taken else found


def _intervals(title: str, columns: Sequence[Column]) -> Figure:
    caption = (
        f"{title}. Left: each seed's score and their mean {_basis(columns)}. Right: the difference from "
        f"{columns[0].task.label}. The margin of equivalence is shaded, and an arrowhead is a value off the scale. "
        f"{intervals_key(columns)}"
    )
    return Figure(caption.strip() + marks_key(columns), intervals_figure(list(map(_band, columns))))


def _basis(columns: Sequence[Column]) -> str:
    return f"on {columns[0].task.split} data, over {seeds_of(row for column in columns for row in column.rows)}"


def _band(column: Column) -> Band:
    title = f"{column.title}: {column.heading} ({column.direction})"
    rows = [_row(column, row, _verdict(column, row)) for row in column.rows]
    scores = f"{column.task.split} {column.metric}", column.score_scale
    differences = f"difference, {column.unit}", column.difference_scale
    return Band(title, rows, *scores, *differences, column.factor * column.rows[0].margin)


def _verdict(column: Column, row: Comparison) -> str:
    words = row.verdict.removeprefix(f"{NO_VERDICT}: ").removeprefix("both are ").removeprefix("still ")
    is_bound = row.baseline is None and row.is_lower_bound
    return f"{column.brief(row)} {words}" if row.verdict in MARKS or is_bound else words


def _grid(columns: Sequence[Column], labels: Sequence[str]) -> Grid:
    def cell(column: Column, label: str) -> Row:
        row = column.row_of(label)
        return _row(column, row, column.brief(row)) if row else Row(label, [], None, "", "")

    return {Heading(own.title, own.label, own.length): [cell(own, label) for label in labels] for own in columns}


def _row(column: Column, row: Comparison, text: str) -> Row:
    values = [column.factor * value for value in row.values.values()]
    return Row(row.record.label, values, column.scaled(row.difference), row.verdict, text)

"""Gives every kind of table one interface, matches column names, and finds the header in a grid of cells."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from triptych.data.files.reading import Reading
from triptych.data.files.text import cell_text
from triptych.errors import listing, require

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS, _MOST_FULL_TITLE_ROWS = 30, 5


def plain(name: object) -> str:
    """Strips a name of case, spaces and punctuation, so that "Review Text" and "review_text" are the same."""
    return re.sub(r"[\W_]+", "", str(name).casefold()) or str(name)


def columns_meant(name: str, columns: Sequence[str]) -> list[str]:
    """Returns the columns that `name` may mean: by name or, failing that, by number from 1."""
    named = [name] if name in columns else [column for column in columns if plain(column) == plain(name)]
    named = named or [column for column in columns if column == f"column {name}"]
    return named or ([columns[int(name) - 1]] if name.isdecimal() and 0 < int(name) <= len(columns) else [])


def match_column(name: str, columns: Sequence[str], place: str, option: str | None = None) -> str:
    """Returns the one column that `name` means. An error names `option` as the way out."""
    matches = columns_meant(name, columns)
    way_out = f": choose with {option}." if option else "."
    require(matches, f"{place} has no column {name!r}. Its columns are {listing(columns)}{way_out}")
    require(len(matches) == 1, f"{place} has several columns like {name!r}, {listing(matches)}{way_out}")
    return matches[0]


Record = tuple[int, Sequence[Any]]
"""A record is a line number, and the cells that start there."""


class Row(NamedTuple):
    place: str
    cells: dict[str, Any]
    problem: str | None = None
    """Says why the cells cannot be trusted, if they cannot."""

    @property
    def is_blank(self) -> bool:
        return not self.problem and not any(map(_is_filled, self.cells.values()))


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    """Streams every row below the header, blank ones too."""
    folder: Path = Path()
    """Relative paths in the cells start from this folder."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """Maps each column of class numbers to the class names that the file gives."""
    has_header: bool = True
    delimiter: str | None = None
    """Only CSV and TSV have a delimiter."""
    kind: str = "a table"
    """The data's summary calls the table this."""
    uncalculated: dict[str, str] = field(default_factory=dict)
    """Maps a column to its first cell that holds a formula without a computed value."""

    def require_values(self, columns: Iterable[str], reading: Reading) -> None:
        cells = [self.uncalculated[name] for name in columns if name in self.uncalculated]
        if cells:
            reading.unsettled(
                f"{self.name}, cell {cells[0]} holds a formula without its value: open the workbook in a spreadsheet "
                "program, and save it."
            )

    def sample(self, count: int = SAMPLE_ROWS) -> list[dict[str, Any]]:
        """Returns the cells of the first usable rows."""
        usable = (row.cells for row in self.rows() if not row.problem and not row.is_blank)
        return list(itertools.islice(usable, count))


@dataclass(frozen=True)
class HeaderHint:
    """Holds what the caller knows about the header, which tells it from a title above it."""

    names: frozenset[str] = frozenset()
    """The columns may have these names, spelt as `plain` spells them."""
    present: bool | None = True
    """Says whether there is a header. With None, there is one only if a row holds the known names."""
    enough: int = 2
    """A row is the header if it has this many known names, or one for each column of a narrower table."""

    def matches(self, cells: Sequence[Any]) -> int:
        return len({plain(cell) for cell in cells if isinstance(cell, str) and len(cell) < 500} & self.names)


class Header(NamedTuple):
    position: int
    """The index of the header among the records, or of the first row if there is no header."""
    present: bool
    matches: int
    width: int


def find_header(sample: list[Record], hint: HeaderHint) -> Header | None:
    """Finds the first row that names known columns or, failing that, the first that is as wide as the data."""
    rows = [(position, cells) for position, (_, cells) in enumerate(sample) if _width(cells)]
    if not rows:
        return None
    usual = Counter(_width(cells) for _, cells in rows).most_common(1)[0][0]
    top = rows[:_MOST_TITLE_ROWS]
    position, cells = max(top, key=lambda row: hint.matches(row[1]))
    named = hint.matches(cells) >= min(hint.enough, usual) and hint.present is not False
    if not named:
        wide = (row for row in top if _width(row[1]) >= usual and sum(map(_is_filled, row[1])) >= min(2, usual))
        position, cells = next(wide, top[0])
        if hint.present and hint.matches(top[0][1]) == _width(top[0][1]) == 1 and not hint.matches(cells):
            position, cells = top[0]  # The table has one column, whose texts happen to hold the delimiter.
    present = named if hint.present is None else hint.present
    width = _width(cells) if present else max(_width(cells) for start, cells in rows if start >= position)
    return Header(position, present, hint.matches(cells), width)


def grid_table(
    name: str, records: Callable[[], Iterator[Record]], hint: HeaderHint, reading: Reading, unit: str, **details: Any
) -> Table:
    """Builds a table from rows of cells, as in a CSV file or a sheet. Messages call a row a `unit`."""
    sample = list(itertools.islice(records(), SAMPLE_ROWS))
    header = find_header(sample, hint)
    require(header, f"{name} is empty.")
    assert header is not None
    line, cells = sample[header.position]
    above = [cells for _, cells in sample[: header.position] if _width(cells)]
    if sum(_width(cells) >= header.width for cells in above) > _MOST_FULL_TITLE_ROWS:
        reading.unsettled(
            f"{name}, {unit} {line} looks like a header, and has rows of data above it. Remove those or, if the table "
            f"has no header, set {reading.prefix}header false."
        )
    if above:
        reading.note(f"a title above {unit} {line} ({' '.join(map(cell_text, above[0])).strip()[:40]!r})")
    columns = unique_names(cells[: header.width] if header.present else [None] * header.width)
    too_wide = f"it has more cells than the table's {len(columns)} columns"
    too_wide += ", as when a text that holds the delimiter is not quoted" if unit == "line" else ""

    # A spreadsheet that has split the last text at its commas pads the header to the width of those rows.
    last, delimiter = len(columns) - 1, details.get("delimiter")
    ends = [cell_text(values[last]) for _, values in sample if len(values) > last]
    joins = delimiter and header.present and 2 * sum(end.count(" ") > 1 for end in ends) > len(ends)

    def rows() -> Iterator[Row]:
        for number, values in itertools.islice(records(), header.position + header.present, None):
            if joins and len(columns) < _width(values) <= len(cells):
                reading.note(f"cells under no name joined to the text in {columns[-1]!r}")
                values = [*values[:last], str(delimiter).join(values[last : _width(values)])]
            filled = dict(itertools.zip_longest(columns, values[: len(columns)]))
            yield Row(f"{name}, {unit} {number}", filled, too_wide if _width(values) > len(columns) else None)

    return Table(name, columns, rows, has_header=header.present, **details)


def unique_names(cells: Iterable[Any]) -> list[str]:
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = stem = " ".join(cell_text(cell).split()) or f"column {position}"
        for copy in itertools.count(2):
            if name not in names:
                break
            name = f"{stem} ({copy})"
        names[name] = None
    return list(names)


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _width(cells: Sequence[Any]) -> int:
    return next((end for end in range(len(cells), 0, -1) if _is_filled(cells[end - 1])), 0)

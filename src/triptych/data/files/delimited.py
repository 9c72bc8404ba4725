"""Reads CSV and TSV, with whichever delimiter and quoting the file uses."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from triptych.data.files.reading import Reading
from triptych.data.files.table import SAMPLE_ROWS, HeaderHint, Record, Table, find_header, grid_table
from triptych.data.files.text import MAX_CHARACTERS, read_lines
from triptych.errors import InputError

csv.field_size_limit(MAX_CHARACTERS)

_DELIMITERS = ",;\t|"
_MANY_LINES = 4


def open_delimited(path: Path, usual: str, hint: HeaderHint, reading: Reading) -> Table:
    """Opens a CSV or TSV file, and detects its delimiter. `usual` is the one that the file's suffix promises."""

    def lines() -> Iterator[str]:
        return read_lines(path, reading)

    sample = list(itertools.islice(lines(), 5 * SAMPLE_ROWS))
    if declared := re.fullmatch(r'"?sep=(.)"?', sample[0] if sample else ""):
        delimiter = declared[1]
    else:
        delimiter = max(
            _DELIMITERS, key=lambda candidate: (*_score_delimiter(sample, candidate, hint, reading), candidate == usual)
        )
    if reading.quoting is not None:
        reading.settle("quoted", quoted := reading.quoting)
    elif delimiter == "\t":
        quoted = _is_quoted_tsv(lines, str(path), reading)
    else:
        quoted = True
        _require_no_swallowed_rows(lines, delimiter, str(path), reading)

    def records() -> Iterator[Record]:
        return itertools.islice(_records(lines(), delimiter, quoted, str(path)), bool(declared), None)

    kind = "a TSV table" if delimiter == "\t" else "a CSV table"
    return grid_table(str(path), records, hint, reading, "line", folder=path.parent, delimiter=delimiter, kind=kind)


def _records(lines: Iterable[str], delimiter: str, quoted: bool, name: str) -> Iterator[Record]:
    if not quoted:
        yield from enumerate((line.split(delimiter) for line in lines), 1)
        return
    # Spaces between a closing quote and the line's end are no reason to refuse a row.
    trimmed = (line.rstrip(" ") if line.rstrip(" ").endswith('"') else line for line in lines)
    reader = csv.reader((line + "\n" for line in trimmed), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start}: a quoted cell does not end where it should ({error}). "
            'Close its quotation mark, and write one inside a cell as "", or set --data.quoting false.'
        ) from error


def _score_delimiter(lines: list[str], delimiter: str, hint: HeaderHint, reading: Reading) -> tuple[int, float]:
    """Scores a delimiter by the known names in its header, and then by the share of rows as wide as the header."""
    sample: list[Record] = []
    with contextlib.suppress(InputError):  # The sample may end inside a quoted cell.
        for record in _records(lines, delimiter, delimiter != "\t" and reading.quoting is not False, ""):
            sample.append(record)
    header = find_header(sample, hint)
    if header is None or (header.width == 1 and not header.matches):
        return 0, 0.0
    if delimiter == "\t" and hint.present is not True:
        return header.matches, 1.0  # Sentences hold commas often enough to look like columns, but never tabs.
    widths = [len(cells) for _, cells in sample[header.position :] if any(cells)]
    return header.matches, widths.count(widths[0]) / len(widths)


def _require_no_swallowed_rows(lines: Callable[[], Iterator[str]], delimiter: str, name: str, reading: Reading) -> None:
    """Refuses a file in which two stray quotation marks have joined the rows between them into one cell."""
    widths = Counter(len(cells) for _, cells in itertools.islice(_records(lines(), delimiter, True, name), SAMPLE_ROWS))
    gaps = max(widths.keys() - {0}, key=widths.__getitem__, default=1) - 1
    like_rows, like_prose = [], 0
    for start, cells in _records(lines(), delimiter, True, name):
        if "\n" in (text := delimiter.join(cells)):
            own = list(filter(None, text.split("\n")))
            # Prose has commas too, but it has a space after them, and seldom one in each of many lines.
            mark = re.escape(delimiter) + (r"(?=\S)" if len(own) < _MANY_LINES else "")
            has_cells = all(len(re.findall(mark, line)) >= gaps for line in own) if gaps else delimiter not in text
            if own[1:] and has_cells and '"' not in text:
                like_rows.append(start)
            else:
                like_prose += 1
    if len(like_rows) > like_prose:
        reading.unsettled(
            f"{name}, line {like_rows[0]}: a quoted cell runs over lines that look like rows. If its quotation marks "
            f"are text, set {reading.prefix}quoting false, and otherwise true."
        )


def _is_quoted_tsv(lines: Callable[[], Iterator[str]], name: str, reading: Reading) -> bool:
    """Tells whether quotation marks in a TSV file are a spreadsheet's quoting, or only text."""
    shown, line = _quoting_shown(lines, reading.is_former)
    if shown is not None:
        reading.settle("quoted", shown)
        return shown
    if line and "quoted" not in reading.settled:
        reading.unsettled(
            f"{name}, line {line}: the quotation marks around a whole cell may be text, or quoting. If they are text, "
            f"set {reading.prefix}quoting false, and otherwise true."
        )
    return reading.is_former or reading.settled.get("quoted", True)


def _quoting_shown(lines: Callable[[], Iterator[str]], is_former: bool) -> tuple[bool | None, int]:
    """Returns whether a TSV file is quoted, or None if that is unclear, and the first line with needless quotes.

    The marks are text if they do not parse, if they join cells or rows, or if a cell holds one without being quoted,
    which a program that quotes never writes.
    """
    line_widths, row_widths = Counter[int](), Counter[int]()
    quoted_lines, has_bare_mark, needs_quoting, needless = 0, False, False, 0
    for number, line in enumerate(lines(), 1):
        line_widths[line.count("\t")] += bool(line.strip())
        marked = [cell.strip() for cell in line.split("\t") if '"' in cell]
        insides = [cell[1:-1] for cell in marked if cell.startswith('"')]
        quoted_lines += bool(insides)
        has_bare_mark |= len(insides) < len(marked)
        needs_quoting |= any('""' in inside for inside in insides)
        if not needless and any(re.fullmatch('[^",;]+', inside) for inside in insides):
            needless = number
    if not quoted_lines:
        return False if has_bare_mark else None, 0
    try:
        for _, cells in _records(lines(), "\t", True, ""):
            if any("\t" in cell and "\n" in cell for cell in cells):
                return False, 0
            # A cell of several lines shows in the rows' widths, below. Where it does not, each line is a row.
            needs_quoting |= any("\t" in cell or (is_former and "\n" in cell) for cell in cells)
            row_widths[len(cells) - 1] += any(map(str.strip, cells))
    except InputError:
        return False, 0
    odd_lines, odd_rows = (widths.total() - max(widths.values()) for widths in (line_widths, row_widths))
    if odd_lines != odd_rows:
        return odd_rows < odd_lines, 0
    if needs_quoting or quoted_lines >= line_widths.total():
        return True, 0
    return False if has_bare_mark else None, needless

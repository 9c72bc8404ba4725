"""CSV and TSV, with whichever delimiter and quoting the file uses."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from triptych.data.files.table import SAMPLE_ROWS, HeaderHint, Record, Table, find_header, grid_table
from triptych.data.text import MAX_CHARACTERS, Warn, read_lines
from triptych.errors import InputError

csv.field_size_limit(MAX_CHARACTERS)

_DELIMITERS = ",;\t|"


def open_delimited(path: Path, usual: str, encoding: str | None, hint: HeaderHint, warn: Warn) -> Table:
    """`usual` is the delimiter that the file's suffix promises."""

    def lines() -> Iterator[str]:
        return read_lines(path, encoding, warn)

    sample = list(itertools.islice(lines(), 5 * SAMPLE_ROWS))
    if declared := re.fullmatch(r'"?sep=(.)"?', sample[0] if sample else ""):
        delimiter = declared[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: (*_fit(sample, candidate, hint), candidate == usual))
    quoted = delimiter != "\t" or _is_quoted_tsv(lines, str(path), warn)

    def records() -> Iterator[Record]:
        return itertools.islice(_records(lines(), delimiter, quoted, str(path)), bool(declared), None)

    kind = "a TSV table" if delimiter == "\t" else "a CSV table"
    return grid_table(str(path), records, hint, warn, "line", folder=path.parent, delimiter=delimiter, kind=kind)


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
            'Close its quotation mark, and write one inside a cell as "".'
        ) from error


def _fit(lines: list[str], delimiter: str, hint: HeaderHint) -> tuple[int, float]:
    """How well a delimiter explains the lines: known names in the header, then the share of rows as wide as it."""
    sample: list[Record] = []
    with contextlib.suppress(InputError):  # The sample may end inside a quoted cell.
        for record in _records(lines, delimiter, delimiter != "\t", ""):
            sample.append(record)
    header = find_header(sample, hint)
    if header is None or (header.width == 1 and not header.matches):
        return 0, 0.0
    if delimiter == "\t" and hint.present is not True:
        return header.matches, 1.0  # Sentences hold commas often enough to look like columns, but never tabs.
    widths = [len(cells) for _, cells in sample[header.position :] if any(cells)]
    return header.matches, widths.count(widths[0]) / len(widths)


def _is_quoted_tsv(lines: Callable[[], Iterator[str]], name: str, warn: Warn) -> bool:
    """Whether quotation marks in a TSV file are a spreadsheet's quoting, or only text.

    They are text if they do not parse, if they join cells or rows, or if a cell holds one without being quoted,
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
        return True
    try:
        for _, cells in _records(lines(), "\t", True, ""):
            if any("\t" in cell and "\n" in cell for cell in cells):
                return False
            needs_quoting |= any("\t" in cell or "\n" in cell for cell in cells)
            row_widths[len(cells) - 1] += any(map(str.strip, cells))
    except InputError:
        return False
    odd_lines, odd_rows = (widths.total() - max(widths.values()) for widths in (line_widths, row_widths))
    if odd_lines != odd_rows:
        return odd_rows < odd_lines
    if needs_quoting or quoted_lines >= line_widths.total():
        return True
    if needless and not has_bare_mark:
        warn(
            f"{name}, line {needless}: quotation marks around a whole cell are taken for quoting, and removed. "
            'If they are text, write such a cell as """text""".'
        )
    return not has_bare_mark

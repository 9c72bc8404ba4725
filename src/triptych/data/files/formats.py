"""Opens a table of any format, and finds the splits in a file that holds several."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from triptych.data.files.delimited import open_delimited
from triptych.data.files.kinds import IMAGE_SUFFIXES, WORKBOOKS, is_table, is_text_file, refuse_unsupported, suffix_of
from triptych.data.files.reading import Reading
from triptych.data.files.records import json_sections, open_json
from triptych.data.files.table import HeaderHint, Row, Table
from triptych.data.files.text import read_lines
from triptych.errors import require

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def open_table(path: Path, hint: HeaderHint, reading: Reading, section: str | None = None) -> Table:
    """Opens a table by its suffix. In a file of several tables, `section` is one of the names from `sections`."""
    refuse_unsupported([path])
    # The binary formats' libraries take a second to import, and most runs need none.
    match suffix := suffix_of(path):
        case ".csv":
            return open_delimited(path, ",", hint, reading)
        case ".jsonl" | ".ndjson" | ".json":
            return open_json(path, reading, section)
        case ".parquet" | ".arrow" | ".feather":
            from triptych.data.files.arrow import open_arrow, open_parquet

            return open_parquet(path) if suffix == ".parquet" else open_arrow(path, reading)
        case ".npz":
            from triptych.data.files.arrays import open_arrays

            return open_arrays(path, section)
        case ".xlsx" | ".xlsm":
            from triptych.data.files.workbook import open_workbook

            return open_workbook(path, section, hint, reading)
    if has_fasttext_lines(path, reading):
        return _open_fasttext(path, reading)
    require(
        suffix not in IMAGE_SUFFIXES | {".xml", ".sgm", ".tmx", ".html", ".arff"},
        f"{path} is not a kind of table that can be read: save it as CSV, TSV, JSON Lines, Parquet or xlsx.",
    )
    return open_delimited(path, "\t", hint, reading)


def sections(path: Path, reading: Reading) -> list[str]:
    """Returns the names of the tables in one file: its sheets, its lists of records, or its sets of arrays."""
    if (suffix := suffix_of(path)) in WORKBOOKS:
        from triptych.data.files.workbook import sheet_names

        return sheet_names(path)
    if suffix == ".npz":
        from triptych.data.files.arrays import array_sections

        return array_sections(path)
    return json_sections(path, reading) if suffix == ".json" else []


def has_fasttext_lines(path: Path, reading: Reading) -> bool:
    if not path.is_file() or is_table(path) or not is_text_file(path):
        return False
    lines = itertools.islice(filter(str.strip, read_lines(path, reading)), 1)
    return any(line.startswith("__label__") or _LABEL.fullmatch(line.split()[-1]) for line in lines)


def open_lines(path: Path, column: str, reading: Reading) -> Table:
    """Opens a text file as one column, in which commas, tabs and quotation marks are text."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, reading), 1):
            yield Row(f"{path}, line {number}", {column: line.strip()})

    return Table(str(path), [column], rows, folder=path.parent, kind="an example on each line")


def _open_fasttext(path: Path, reading: Reading) -> Table:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(read_lines(path, reading), 1):
            labels = _LABEL.findall(line)
            # fastText's own benchmark sets keep the commas of the CSV files that they were made from.
            text = _LABEL.sub("", line).strip().removeprefix(", ")
            yield Row(f"{path}, line {number}", {"label": labels if labels[1:] else "".join(labels), "text": text})

    return Table(str(path), ["label", "text"], rows, folder=path.parent, kind="fastText's lines")

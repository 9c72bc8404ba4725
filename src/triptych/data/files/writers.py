"""Writes tables that a spreadsheet opens safely: text stays text, and numbers stay numbers."""

import contextlib
import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from triptych._support.terminal import printable
from triptych.data.files.text import cell_text
from triptych.errors import require

logger = logging.getLogger(__name__)

WriteRow = Callable[[list[Any]], None]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+]?(\d+([.,]\d+)*|[.,]\d+)([eE][-+]?\d+)?%?\s*")
_EXCEL_ROWS, _EXCEL_CHARACTERS, _EXCEL_DIGITS = 1_048_576, 32_767, 15
_EXCEL_FULL_DIGITS = 11
"""Excel shows a longer number in scientific notation, unless its cell has a format."""
_SURROGATES = "\ud800-\udfff"


@dataclass(frozen=True)
class Formatted:
    """A workbook's number or date with the format that it is shown in, such as 0% or 00000."""

    value: Any
    number_format: str

    def __str__(self) -> str:
        text = cell_text(self.value)
        return text.zfill(len(self.number_format)) if text.isdigit() and set(self.number_format) == {"0"} else text


def open_writer(
    file: BinaryIO, suffix: str, header: list[str], delimiter: str, *, for_excel: bool
) -> contextlib.AbstractContextManager[WriteRow]:
    if suffix == ".xlsx":
        return _workbook(file, header)
    return _parquet(file, header) if suffix == ".parquet" else _delimited(file, header, delimiter, for_excel)


@contextlib.contextmanager
def _delimited(file: BinaryIO, header: list[str], delimiter: str, for_excel: bool) -> Iterator[WriteRow]:
    pending, on_terminal = [header], file.isatty()

    def defused(cell: Any) -> Any:
        cell = str(cell) if isinstance(cell, Formatted) else _flat(cell)
        cell = printable(cell) if on_terminal and isinstance(cell, str) else cell
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

    def write(*rows: list[Any]) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
            map(defused, row) for row in [*pending, *rows]
        )
        # Without a byte-order mark, Excel reads UTF-8 as Windows-1252.
        file.write(text.getvalue().encode("utf-8-sig" if pending and for_excel else "utf-8", errors="replace"))
        file.flush()
        pending.clear()

    yield write
    write()


@contextlib.contextmanager
def _workbook(file: BinaryIO, header: list[str]) -> Iterator[WriteRow]:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, KNOWN_TYPES, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet, rows = workbook.create_sheet("predictions"), 0

    def cell_for(value: Any) -> Any:
        if isinstance(value, Formatted):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        value = _flat(value)
        if getattr(value, "tzinfo", None) or (isinstance(value, int) and len(str(abs(value))) > _EXCEL_DIGITS):
            value = str(value)  # Excel has no time zones, and would round a long id.
        if not isinstance(value, str):
            return value if isinstance(value, KNOWN_TYPES) else cell_for(str(value))
        if len(value) > _EXCEL_CHARACTERS:
            logger.warning(
                f"Row {rows}: a cell is cut to Excel's {_EXCEL_CHARACTERS:,} characters. CSV keeps it whole."
            )
        value = re.sub(f"[{_SURROGATES}\ufffe\uffff]", "\ufffd", value)  # XML cannot hold these.
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        cell.data_type = "s"
        return cell

    def write(row: list[Any]) -> None:
        nonlocal rows
        rows += 1
        require(rows <= _EXCEL_ROWS, f"A sheet holds at most {_EXCEL_ROWS:,} rows: write CSV or Parquet instead.")
        sheet.append([cell_for(value) for value in row])

    try:
        write(header)
        yield write
    finally:
        workbook.save(file)


@contextlib.contextmanager
def _parquet(file: BinaryIO, header: list[str]) -> Iterator[WriteRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: tuple[Any, ...]) -> pa.Array:
        try:
            return pa.array(values)
        except UnicodeEncodeError:
            return column(tuple(map(_encodable, values)))
        except (pa.ArrowException, OverflowError):  # A spreadsheet's column may mix numbers and text.
            return pa.array([None if value is None else _encodable(str(_flat(value))) for value in values])

    # A column's type is known only once all its cells are, so this format does not stream.
    rows: list[list[Any]] = []
    yield rows.append
    columns = zip(*rows, strict=True) if rows else [()] * len(header)
    pq.write_table(pa.table(list(map(column, columns)), header), file)


def as_number(text: Any) -> Any:
    """Converts a text cell to a number if a sheet would show it as it was typed: 12 or 0.5, but not 007 or 1.10."""
    pattern = r"0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]"
    if not (isinstance(text, str) and re.fullmatch(pattern, text) and len(text) <= _EXCEL_DIGITS):
        return text
    number, decimals = float(text) if "." in text else int(text), len(text.partition(".")[2])
    return number if len(text) <= _EXCEL_FULL_DIGITS else Formatted(number, f"0.{'0' * decimals}".rstrip("."))


def _encodable(cell: Any) -> Any:
    """Replaces lone surrogates in a cell, which JSON can hold and UTF-8 cannot."""
    if isinstance(cell, dict):
        return {_encodable(key): _encodable(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(_encodable, cell))
    return re.sub(f"[{_SURROGATES}]", "\ufffd", cell) if isinstance(cell, str) else cell


def _flat(cell: Any) -> Any:
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, dict | list) else cell

"""Reads Excel workbooks."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import openpyxl

from triptych.data.files.archives import open_binary
from triptych.data.files.reading import Reading
from triptych.data.files.table import SAMPLE_ROWS, HeaderHint, Record, Table, find_header, grid_table
from triptych.data.files.writers import Formatted
from triptych.errors import InputError, listing, require


def open_workbook(path: Path, sheet: str | None, hint: HeaderHint, reading: Reading, *, formats: bool = False) -> Table:
    """Opens a workbook's sheet. With `formats`, a number or date with a format of its own comes as `Formatted`."""
    with _opened(path) as workbook:
        samples = {s.title: list(itertools.islice(_records(s), SAMPLE_ROWS)) for s in workbook.worksheets}
    headers = {title: header for title, sample in samples.items() if (header := find_header(sample, hint))}
    require(headers, f"{path} is empty, or holds only formulas without their values.")
    require(sheet is None or sheet in headers, f"{path} has no sheet {sheet!r} with data, only {listing(headers)}.")
    chosen = sheet or max(headers, key=lambda title: headers[title].matches)
    equals = [title for title in headers if headers[title].matches == headers[chosen].matches]
    if sheet is None and equals[1:]:
        reading.unsettled(f"{path} has the sheets {listing(equals)}: choose one with {reading.prefix}sheet.")
    if sheet is None and len(headers) > 1:
        reading.note(f"only the sheet {chosen!r}")

    def records() -> Iterator[Record]:
        with _opened(path) as workbook:
            yield from _records(workbook[chosen], formats)

    name = f"{path} ({sheet})" if sheet and len(headers) > 1 else str(path)
    table = grid_table(name, records, hint, reading, "row", folder=path.parent, kind="a workbook's sheet")
    cells = _uncalculated(path, chosen)
    return replace(table, uncalculated={name: cells[n] for n, name in enumerate(table.columns) if n in cells})


def _uncalculated(path: Path, sheet: str) -> dict[int, str]:
    """Finds each column's first formula without a value. Libraries store none, or 0 and a request to calculate."""
    with open_binary(path) as file, zipfile.ZipFile(file) as parts:
        sheets = (parts.read(name) for name in parts.namelist() if "worksheets/" in name)
        if not any(re.search(rb"[<:]f[ >]", content) for content in sheets):
            return {}
        settings = b"".join(parts.read(name) for name in parts.namelist() if name.endswith("workbook.xml"))
    missing = (None, 0) if b'fullCalcOnLoad="1"' in settings else (None,)
    found: dict[int, str] = {}
    with _opened(path) as values, _opened(path, values=False) as formulas:
        for own in (values, formulas):
            own[sheet].reset_dimensions()
        for value, cell in zip(
            *(itertools.chain.from_iterable(own[sheet].rows) for own in (values, formulas)), strict=True
        ):
            if cell.data_type == "f" and value.data_type == "n" and value.value in missing:
                found.setdefault(cell.column - 1, cell.coordinate)
    return found


def sheet_names(path: Path) -> list[str]:
    """Returns the names of the sheets that hold data."""
    with _opened(path) as workbook:
        return [sheet.title for sheet in workbook.worksheets if next(_records(sheet), None)]


def _records(sheet: "openpyxl.worksheet.worksheet.Worksheet", formats: bool = False) -> Iterator[Record]:
    """Yields the rows up to the last that holds a value. Formatting alone can stretch a sheet to a million rows."""
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut rows off.
    last = 0
    for number, row in filter(itemgetter(1), enumerate(sheet.iter_rows(values_only=not formats), 1)):
        values = list(map(_with_format, row)) if formats else row
        if any(value not in (None, "") for value in values):
            yield from ((blank, ()) for blank in range(last + 1, number))
            yield number, values
            last = number


def _with_format(cell: Any) -> Any:
    is_plain = cell.value is None or isinstance(cell.value, str) or cell.number_format == "General"
    return cell.value if is_plain else Formatted(cell.value, cell.number_format)


@contextmanager
def _opened(path: Path, *, values: bool = True) -> Iterator[openpyxl.Workbook]:
    with open_binary(path) as file:
        try:
            # The warnings are about styles and extensions, which hold no data.
            with warnings.catch_warnings(action="ignore"):
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=values)
            with closing(workbook):
                yield workbook
        # A damaged workbook fails anywhere in the zip and XML readers.
        except Exception as error:
            raise InputError(f"{path} cannot be read as an .xlsx workbook ({error}): save it again as one.") from error

"""Reads JSON tables: a record on each line, a list of records, and the forms that pandas writes."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from triptych.data.files.kinds import suffix_of
from triptych.data.files.reading import Reading
from triptych.data.files.table import Row, Table, plain, unique_names
from triptych.data.files.text import Unended, read_lines
from triptych.errors import InputError, listing, require

MAX_JSON_CHARACTERS = 1_000_000_000
"""This limits a file that holds one JSON value, since it is read whole."""


def open_json(path: Path, reading: Reading, section: str | None = None) -> Table:
    def line_rows() -> Iterator[Row]:
        return (_line_row(f"{path}, line {n}", line) for n, line in enumerate(read_lines(path, reading), 1))

    if (whole := _read_single_value(path, reading)) is None:
        return _table(path, str(path), line_rows)
    name = f"{path} ({section})" if section else str(path)
    require(records := _records(whole[section] if section else whole, name), f"{name} is empty.")
    has_header = not isinstance(records[0], list)
    if not has_header:
        columns = unique_names([None] * len(records[0]))
        records = [_by_position(columns, record) for record in records]
    return _table(path, name, lambda: (_row(f"{name}, record {n}", r) for n, r in enumerate(records, 1)), has_header)


def json_sections(path: Path, reading: Reading) -> list[str]:
    whole = _read_single_value(path, reading, only="{")
    return _lists_in(whole) if isinstance(whole, dict) else []


def _read_single_value(path: Path, reading: Reading, only: str = "[{") -> Any:
    """Returns the file's one JSON value, or None if it has one on each line."""
    lines = filter(str.strip, read_lines(path, reading, any_length=True))
    first, second = next(lines, "").strip(), next(lines, None)
    if not first.startswith(tuple(only)):
        return None
    if first[0] == "{" and (suffix_of(path) != ".json" or (second and not _line_row("", first).problem)):
        return None
    pieces, size = [], 0
    for line in read_lines(path, reading, any_length=True):
        pieces.append(line if isinstance(line, Unended) else f"{line}\n")
        size += len(line)
        require(size <= MAX_JSON_CHARACTERS, f"{path} is past the limit of {MAX_JSON_CHARACTERS:,} characters.")
    try:
        return json.loads("".join(pieces), strict=False)
    except (ValueError, RecursionError) as error:
        if first[0] == "{" and second and second.startswith("{"):  # It is JSON Lines with a faulty first line.
            return None
        raise InputError(f"{path} is neither a JSON list of objects nor one object a line ({error}).") from error


def _lists_in(whole: dict[str, Any]) -> list[str]:
    return [key for key, own in whole.items() if isinstance(own, list) and own and isinstance(own[0], dict | list)]


def _records(value: Any, name: str) -> list[Any]:
    if isinstance(value, list):
        return value
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [_by_position(unique_names(value["columns"]), row) for row in value["data"]]
    if parts and all(isinstance(part, dict) for part in parts):
        # pandas writes either {column: {row: cell}} or {row: {column: cell}}, and its row names are usually numbers.
        is_numbered = [all(map(str.isdigit, keys)) for keys in (value, parts[0])]
        if not is_numbered[1] and (is_numbered[0] or len(parts) > len(parts[0])):
            return parts
        if is_numbered[1] or len(parts) > 1:
            return [{column: cells.get(row) for column, cells in value.items()} for row in parts[0]]
    lists = _lists_in(value)
    is_columns = all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1
    if is_columns and len(lists) < len(parts):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
    require(len(lists) < 2, f"{name} holds the lists {listing(lists)}: name them train, validation and test.")
    return value[lists[0]] if lists else [value]


def _by_position(columns: list[str], cells: Any) -> Any:
    return dict(zip(columns, cells, strict=True)) if isinstance(cells, list) and len(cells) == len(columns) else None


def _table(path: Path, name: str, parsed: Callable[[], Iterator[Row]], has_header: bool = True) -> Table:
    shapes = dict.fromkeys(tuple(row.cells) for row in parsed())  # The last record may bring a new key.
    keys = dict.fromkeys(key for shape in shapes for key in shape)
    if not keys:
        faulty = next((row for row in parsed() if row.problem), None)
        raise InputError(f"{faulty.place}: {faulty.problem}." if faulty else f"{path} is empty.")
    spelling = {plain(key): key for key in reversed(keys)}

    def spelt(own: Collection[str]) -> Collection[str]:
        """Unifies the spelling of keys. A key in another case is the same column, unless one record has both."""
        names = [spelling.get(plain(key), key) for key in own]
        return names if len(set(names)) == len(names) else own

    def rows() -> Iterator[Row]:
        for row in parsed():
            yield row._replace(cells=dict(zip(spelt(row.cells), row.cells.values(), strict=True)))

    columns = dict.fromkeys(key for shape in shapes for key in spelt(shape))
    return Table(name, list(columns), rows, folder=path.parent, has_header=has_header, kind="JSON records")


def _line_row(place: str, line: str) -> Row:
    try:
        return _row(place, json.loads(line, strict=False) if line.strip() else {})
    except (ValueError, RecursionError) as error:
        return Row(place, {}, f"it is not one JSON object ({getattr(error, 'msg', error)})")


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        return Row(place, {}, "it is not a JSON object")
    return Row(place, {key.strip(): value for key, value in record.items()})

"""Reads the inputs of `triptych predict` from standard input, files, folders and tables."""

import contextlib
import io
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from triptych.data.files import columns
from triptych.data.files.archives import as_packed, is_archive
from triptych.data.files.formats import has_fasttext_lines, open_table, sections
from triptych.data.files.kinds import (
    BINARY_TABLES,
    JSON_TABLES,
    WORKBOOKS,
    is_table,
    is_text_file,
    refuse_unsupported,
    suffix_of,
)
from triptych.data.files.layout import (
    data_entries,
    find_splits,
    innermost,
    is_paperwork,
    require_shards,
    sections_by_split,
    walk,
    without_companions,
)
from triptych.data.files.profiles import had_header, is_unnamed, likely_texts, opened
from triptych.data.files.reading import Reading
from triptych.data.files.table import HeaderHint, Table, plain
from triptych.data.files.text import decode_lines, join_fields, read_document, read_lines
from triptych.data.files.writers import Formatted
from triptych.errors import InputError, listing, require

logger = logging.getLogger(__name__)

_APPLIES_TO = {
    "column": "a table",
    "sheet": "an xlsx workbook",
    "encoding": "text, CSV or JSON",
    "per_file": "a text file",
    "header": "CSV, TSV or a workbook",
    "quoting": "CSV or TSV",
    "pair_column": "a table of documents",
}


class Item(NamedTuple):
    value: Any
    """The predictor takes this value."""
    cells: dict[str, Any]
    """The output repeats these cells beside the prediction."""
    table: Table | None = None


@dataclass(frozen=True)
class Inputs:
    items: Iterator[Item]
    columns: list[str]
    tables: list[Table] = field(default_factory=list)
    options: frozenset[str] = frozenset()
    """These options of the reader apply to at least one of the inputs."""


@dataclass(frozen=True)
class InputReader:
    """Reads texts from lines, files and tables. A task with other inputs overrides the public methods."""

    file_kind: ClassVar[str] = "text files"
    takes_text: ClassVar[bool] = True
    takes_whole_files: ClassVar[bool] = True
    """If true, a whole file can be one input. Otherwise each line is an input, also in a folder's files."""
    allows_any_suffix: ClassVar[bool] = False
    """If true, an output of plain lines may have any suffix, as the files of a parallel corpus do."""
    takes_pairs: ClassVar[bool] = False
    description: Any
    guard: Callable[[Path | int], None]
    """The reader calls this with each file or descriptor before it reads from it."""
    column: str | None = None
    per_file: bool = False
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    pair_column: str | None = None

    @cached_property
    def reading(self) -> Reading:
        note = cache(lambda phrase: logger.info(f"Input: {phrase}."))
        return Reading(self.encoding, self.quoting, dict(self.description.reading), prefix="--", note=note)

    def is_table(self, file: Path) -> bool:
        if is_table(file) or self.per_file or not (self.takes_text and is_text_file(file) and file.is_file()):
            return is_table(file)
        # A table with tabs often has no suffix, and then its label must not be read as part of the text.
        has_tabs = "\t" in next(read_lines(file, self.reading), "").strip()
        return (has_tabs and self._had_header is False) or has_fasttext_lines(file, self.reading)

    @property
    def _had_header(self) -> bool | None:
        return had_header(self.description.input_columns)

    def lines_of(self, file: Path) -> Iterator[str]:
        return read_lines(file, self.reading)

    def is_input_file(self, file: Path) -> bool:
        return is_text_file(file) and not is_table(file)

    def from_line(self, line: str, folder: Path) -> Any:
        return line

    def from_file(self, file: Path) -> Any:
        return read_document(file, reading=self.reading)

    def from_cells(self, table: Table, place: str, cells: list[Any]) -> Any:
        require(not any(isinstance(cell, dict | list | bytes) for cell in cells), f"{place}: its text is not a string.")
        return join_fields(cells)

    def header_hint(self) -> HeaderHint:
        chosen = [*columns.column_names(self.column), *self.description.input_columns]
        return columns.header_hint(columns.TEXT, columns.IMAGE, columns.LABEL, chosen=chosen)

    def open_table(self, path: Path, section: str | None) -> Table:
        def open_as(hint: HeaderHint) -> Table:
            if suffix_of(path) not in WORKBOOKS:
                return open_table(path, hint, self.reading, section)
            from triptych.data.files.workbook import open_workbook

            return open_workbook(path, section, hint, self.reading, formats=True)

        hint = self.header_hint()
        if hint.present is None and self.header is None:
            return open_as(hint)
        return opened(open_as, hint, self.reading, self.header, self._had_header)

    def obvious_column(self, table: Table) -> str:
        """Guesses the input column of a table that lacks the column which the model was trained on."""
        if all(map(is_unnamed, table.columns)) and len(found := likely_texts(table)) == 1:
            return found[0]
        columns.choose_column(table, None, columns.TEXT, "--column")
        return columns.choose_text_columns(table, None, "--column", self.reading.unsettled)[0]

    def input_columns(self, table: Table) -> list[str]:
        trained = self.description.input_columns
        is_known = bool(trained) and plain(trained[0]) in map(plain, table.columns)
        is_numbered = bool(trained) and all(map(is_unnamed, trained)) and not (is_known and table.has_header)
        if is_numbered and self.takes_text and not self.column:
            # In a table without a header, dropping the label column moves the text columns.
            if not trained[1:] and columns.obvious_columns(table, columns.TEXT):
                return [self.obvious_column(table)]
            if len(table.columns) <= len(trained):
                return table.columns
            if len(found := likely_texts(table)) == len(trained):
                return found
        if self.column or len(trained) > 1 or is_known:
            return columns.chosen_columns(table, self.column or [*trained], "--column")
        return [self.obvious_column(table)]

    @cached_property
    def warn(self) -> Callable[[str], None]:
        """Returns a function that logs each distinct warning once."""
        return cache(logger.warning)

    def open(self, names: list[str]) -> Inputs:
        """Checks every input and header at once, and then reads the content lazily."""
        if self.per_file and not (self.takes_text and self.takes_whole_files):
            raise InputError("--per_file is for models that read whole documents or prompts.")
        parts = [part for name in names for part in self._open_one(name)]
        for option, kind in _APPLIES_TO.items():
            is_set = self.per_file if option == "per_file" else getattr(self, option) is not None
            if is_set and not any(option in part.options for part in parts):
                raise InputError(f"--{option} applies to {kind}, which is not among the inputs: leave it out.")
        return Inputs(
            itertools.chain.from_iterable(part.items for part in parts),
            list(dict.fromkeys(column for part in parts for column in part.columns)),
            [table for part in parts for table in part.tables],
        )

    def _open_one(self, name: str) -> list[Inputs]:
        if name == "-":
            with contextlib.suppress(io.UnsupportedOperation):  # In a notebook it has no descriptor.
                self.guard(sys.stdin.fileno())
            lines = decode_lines(sys.stdin.buffer, "Standard input", self.encoding or "utf-8")
            return [self._lines(iter(["\n".join(lines)]) if self.per_file else lines, Path())]
        path = Path(name).expanduser()
        shown = name if len(name) <= 80 else f"{name[:30]}…{name[-49:]}"
        require(_exists(path), f"{shown} does not exist. To predict from a text itself, pipe it to standard input.")
        self.guard(path)
        path = innermost(path, self.reading) if is_archive(path) else path
        if path.is_dir():
            return list(map(self._table, self._tables_in(path))) or [self._folder(path)]
        refuse_unsupported([path])
        if self.is_table(path):
            return [self._table(path)]
        if self.per_file or (not self.takes_text and suffix_of(path) != ".txt"):
            return [self._files([path])]
        require(is_text_file(path), f"{path} is not text or a table, which this model takes.")
        return [self._lines(self.lines_of(path), path.parent)]

    def _tables_in(self, folder: Path) -> list[Path]:
        """Finds the tables of a folder without input files: those of its test split, or all if it has no splits."""
        files = (file for entry in data_entries(folder) for file in walk(entry) if not is_paperwork(file))
        if not data_entries(folder) or any(self.is_input_file(file) for file in files):
            return []
        splits = find_splits(innermost(folder, self.reading), self.reading)
        split = next(name for name in ("test", "validation", "train") if name in splits)
        found = (file for part in splits[split] for file in walk(part) if not is_paperwork(file))
        if tables := without_companions(list(filter(self.is_table, found))):
            require_shards(tables)
        if tables and len(splits) > 1:
            self.warn(f"{as_packed(folder)}: only the {split} split is read.")
        for table in tables:
            self.guard(table)
        return tables

    def _lines(self, lines: Iterator[str], folder: Path) -> Inputs:
        name = "text" if self.takes_text else "path"
        items = (Item(self.from_line(line, folder), {name: line}) for line in lines)
        return Inputs(items, [name], options=frozenset({"encoding", "per_file"}))

    def _folder(self, folder: Path) -> Inputs:
        files = list(walk(folder, dotted=True))
        usable = list(filter(self.is_input_file, files))
        refuse_unsupported([] if usable else files)
        require(usable, f"{folder} holds no {self.file_kind}.")
        if others := sorted(set(files) - set(usable)):
            logger.warning(
                f"{folder}: {len(others):,} other files are not read ({listing((f.name for f in others), 3)})."
            )
        for file in usable:
            self.guard(file)
        if self.takes_whole_files:
            return self._files(usable)
        lines = ((file, line) for file in usable for line in self.lines_of(file))
        items = (Item(line, {"path": _name(file), "text": line}) for file, line in lines)
        return Inputs(items, ["path", "text"], options=frozenset({"encoding"}))

    def _files(self, files: list[Path]) -> Inputs:
        options = frozenset({"encoding", "per_file"} if self.takes_text else ())
        return Inputs((Item(self.from_file(file), {"path": _name(file)}) for file in files), ["path"], options=options)

    def _table(self, path: Path) -> Inputs:
        suffix, section = suffix_of(path), self.sheet
        if suffix not in WORKBOOKS:
            *others, section = sections_by_split(sections(path, self.reading)).values() or [None]
            if others:
                self.warn(f"{path}: only {section!r} is read.")
        table = self.open_table(path, section)
        options = {"sheet"} if suffix in WORKBOOKS else set() if suffix in BINARY_TABLES else {"encoding"}
        options |= set() if suffix in (BINARY_TABLES | JSON_TABLES) - WORKBOOKS else {"header"}
        options |= {"quoting"} if table.delimiter else set()
        options |= {"pair_column"} if self.takes_pairs else set()
        names = self.input_columns(table)
        table.require_values(names, self.reading)
        require(self.takes_text or len(names) == 1, "An input comes from one column: give --column one name.")

        def items() -> Iterator[Item]:
            for row in table.rows():
                if row.problem:
                    raise InputError(f"{row.place}: {row.problem}.")
                cells = [plain_value(row.cells.get(name)) for name in names]
                yield Item(self.from_cells(table, row.place, cells), row.cells, table)

        return Inputs(items(), table.columns, [table], frozenset({"column", *options}))


def plain_value(cell: Any) -> Any:
    return cell.value if isinstance(cell, Formatted) else cell


def _name(file: Path) -> str:
    """Returns a file's name with any bytes that are not UTF-8 escaped, so that different names stay different."""
    return os.fsencode(as_packed(file)).decode(errors="backslashreplace")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A sentence given as an argument may be too long for a file name.
        return False

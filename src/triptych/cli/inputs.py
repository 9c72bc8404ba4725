"""What `triptych predict` reads."""

import itertools
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from triptych.data.files.formats import is_table, open_table, suffix_of
from triptych.data.files.layout import walk
from triptych.data.files.table import HeaderHint, Table
from triptych.data.readers import columns
from triptych.data.readers.documents import is_text_file
from triptych.data.readers.images import image_in_cell, is_image_file
from triptych.data.readers.languages import CODES, code
from triptych.errors import InputError, listing, require
from triptych.preprocessing.columns import plain
from triptych.preprocessing.images import NamedImage
from triptych.preprocessing.text import decode_lines, join_fields, read_document, read_lines

logger = logging.getLogger(__name__)


class Item(NamedTuple):
    value: Any
    """What the predictor takes."""
    cells: dict[str, Any]
    """What comes back beside the prediction."""


@dataclass(frozen=True)
class Inputs:
    items: Iterator[Item]
    columns: list[str]
    tables: list[Table] = field(default_factory=list)


@dataclass(frozen=True)
class InputReader:
    description: Any
    column: str | None = None
    per_file: bool = False
    encoding: str | None = None
    sheet: str | None = None

    def open(self, names: list[str]) -> Inputs:
        """Checks every input and header now; the content streams."""
        parts = [self._open_one(name) for name in names]
        return Inputs(
            itertools.chain.from_iterable(part.items for part in parts),
            list(dict.fromkeys(column for part in parts for column in part.columns)),
            [table for part in parts for table in part.tables],
        )

    @property
    def _task(self) -> str:
        return self.description.task

    def _open_one(self, name: str) -> Inputs:
        if name == "-":
            return self._lines(decode_lines(sys.stdin.buffer, "Standard input", self.encoding or "utf-8"), Path())
        path = Path(name).expanduser()
        require(_exists(path), f"{name[:80]} does not exist. To predict from a text itself, pipe it to standard input.")
        if is_table(path):
            return self._table(path)
        if path.is_dir():
            return self._folder(path)
        if self.per_file or (self._task == "images" and suffix_of(path) != ".txt"):
            return self._files([path])
        require(is_text_file(path), f"{path} is not text or a table, and this model is of the {self._task} task.")
        return self._lines(read_lines(path, self.encoding), path.parent)

    def _lines(self, lines: Iterator[str], folder: Path) -> Inputs:
        if self._task == "images":
            return Inputs((Item(line.strip() and folder / line.strip(), {"path": line}) for line in lines), ["path"])
        return Inputs((Item(line, {"text": line}) for line in lines), ["text"])

    def _folder(self, folder: Path) -> Inputs:
        files = list(walk(folder))
        usable = [
            f for f in files if (is_image_file(f) if self._task == "images" else is_text_file(f) and not is_table(f))
        ]
        require(usable, f"{folder} holds no {'images' if self._task == 'images' else 'text files'}.")
        if others := sorted(set(files) - set(usable)):
            logger.warning(
                f"{folder}: {len(others):,} other files are not read ({listing((f.name for f in others), 3)})."
            )
        if self._task != "translation":
            return self._files(usable)
        lines = ((file, line) for file in usable for line in read_lines(file, self.encoding))
        return Inputs((Item(line, {"path": str(file), "text": line}) for file, line in lines), ["path", "text"])

    def _files(self, files: list[Path]) -> Inputs:
        def value(file: Path) -> Path | str:
            return file if self._task == "images" else read_document(file, self.encoding)

        return Inputs((Item(value(file), {"path": str(file)}) for file in files), ["path"])

    def _table(self, path: Path) -> Inputs:
        table = open_table(
            path, self._header_hint(), cache(logger.warning), self.encoding, self.sheet
        )  # Each warning once.
        names = self._input_columns(table)

        def items() -> Iterator[Item]:
            for row in table.rows():
                if row.problem:
                    raise InputError(f"{row.place}: {row.problem}.")
                yield Item(self._value(table, row.place, [row.cells.get(name) for name in names]), row.cells)

        return Inputs(items(), table.columns, [table])

    def _value(self, table: Table, place: str, cells: list[Any]) -> Any:
        if self._task == "images":
            image = image_in_cell(table, cells[0])
            return image and NamedImage(f"{place}, {image}" if isinstance(image, Path) else place, image)
        if self._task == "translation" and isinstance(cells[0], dict):  # The hub's `translation` records.
            source = self.description.source_lang
            require(source in cells[0], f"{place} has no side {source!r}, only {listing(cells[0])}.")
            cells = [cells[0][source]]
        require(not any(isinstance(cell, dict | list | bytes) for cell in cells), f"{place}: its text is not a string.")
        return join_fields(cells)

    @property
    def _trained_columns(self) -> list[str]:
        if hasattr(self.description, "text_columns"):
            return self.description.text_columns
        return list(
            filter(None, [self.description.image_column if self._task == "images" else self.description.source_lang])
        )

    def _header_hint(self) -> HeaderHint:
        chosen = [*columns.column_names(self.column), *self._trained_columns]
        hint = columns.header_hint(columns.TEXT, columns.IMAGE, columns.LABEL, chosen=chosen)
        if self._task == "translation" and not self.column:
            return HeaderHint(hint.names | set(CODES), present=None, enough=1)
        return hint

    def _input_columns(self, table: Table) -> list[str]:
        trained = self._trained_columns
        if self.column or len(trained) > 1 or (trained and plain(trained[0]) in map(plain, table.columns)):
            return columns.choose_text_columns(table, self.column or trained, "--column")
        if self._task == "translation":
            sides = {code(name) for name in [*trained, "source"]}
            named = [name for name in table.columns if code(name) in sides]
            if found := named or columns.obvious_columns(table, [*columns.TEXT, ["translation"]]):
                return found[:1]
            require(
                not table.has_header, f"{table.name} has the columns {listing(table.columns)}: choose with --column."
            )
            logger.warning(f"{table.name} is read without a header, and its first column is translated: see --column.")
            return table.columns[:1]
        return [
            columns.choose_column(table, None, columns.IMAGE if self._task == "images" else columns.TEXT, "--column")
        ]


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A sentence given as an argument may be too long for a file name.
        return False

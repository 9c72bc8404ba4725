"""Inspects a table's cells when its names do not tell whether it has a header, or which columns are texts."""

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from triptych.data.files.reading import Reading
from triptych.data.files.table import HeaderHint, Table, plain
from triptych.data.files.text import cell_text
from triptych.errors import listing

_ROWS, _MOST_CATEGORIES = 2000, 1000
_LONGEST_NAME, _MOST_WORDS_IN_A_NAME = 40, 4
_MOST_TEXTS_JOINED = 3
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FLAGS = {"0", "1", "0.0", "1.0", "true", "false"}


@dataclass(frozen=True)
class Profile:
    name: str
    values: Counter[str]
    """Counts the values of the column's filled cells."""
    rows: int

    def _share(self, holds: Callable[[str], object]) -> float:
        return sum(count for value, count in self.values.items() if holds(value)) / max(1, self.values.total())

    @cached_property
    def is_number(self) -> bool:
        return self._share(_NUMBER.fullmatch) > 0.9

    @property
    def is_quantity(self) -> bool:
        """Tells whether the column holds numbers that cannot be ids."""
        return self.is_number and self._share(str.isdigit) < 0.9

    @property
    def is_prose(self) -> bool:
        """Tells whether the column holds texts that are longer than the name of a person or a place."""
        return self.is_text and self._share(lambda value: value.count(" ") > 2 or len(value.encode()) > 30) > 0.5

    @cached_property
    def is_text(self) -> bool:
        def reads_as_text(value: str) -> bool:
            is_date_or_code = 3 * sum(map(str.isdigit, value)) > len(value)
            return (" " in value or (len(value) > 4 and not value.isascii())) and not is_date_or_code

        is_varied = len(self.values) > self.values.total() / 4
        return is_varied and 2 * self.values.total() > self.rows and self._share(reads_as_text) > 0.5

    @property
    def is_category(self) -> bool:
        is_few = 2 <= len(self.values) <= min(_MOST_CATEGORIES, self.values.total() / 2)
        return is_few and self.values.total() > 0.9 * self.rows and not self.is_text

    @property
    def is_flag(self) -> bool:
        return bool(self.values) and {value.lower() for value in self.values} <= _FLAGS


def profiles(table: Table, columns: Sequence[str], skip: int = 0, *, to_end: bool = True) -> list[Profile]:
    """Profiles columns from the first rows. One that is constant there is read to its end, as it may be sorted."""
    rows = itertools.islice((row.cells for row in table.rows() if not row.problem and not row.is_blank), skip, None)
    sample = list(itertools.islice(rows, _ROWS))
    found = {name: Counter(filter(None, (_text(cells.get(name)) for cells in sample))) for name in columns}
    constant = [name for name in columns if len(found[name]) == 1 and to_end]
    if constant:
        for cells in rows:
            for name in constant:
                if len(found[name]) <= _MOST_CATEGORIES and (value := _text(cells.get(name))):
                    found[name][value] += 1
    return [Profile(name, values, len(sample)) for name, values in found.items()]


def _text(cell: Any) -> str:
    return "" if isinstance(cell, bytes | dict) else cell_text(getattr(cell, "value", cell))


def opened(
    open_as: Callable[[HeaderHint], Table], hint: HeaderHint, reading: Reading, header: bool | None, usual: bool | None
) -> Table:
    """Opens a table with or without a header. If `header` is None, the first row's look decides.

    `usual` says whether the table of training had a header.
    """
    table = open_as(replace(hint, present=header is not False))
    if header is not None or hint.matches(table.columns) >= min(2, len(table.columns)):
        return table
    bare = open_as(replace(hint, present=False))
    return table if bare.has_header or _starts_with_names(bare, hint, reading, usual) else bare


def _starts_with_names(table: Table, hint: HeaderHint, reading: Reading, usual: bool | None) -> bool:
    first = {name: _text(cell) for cells in table.sample(1) for name, cell in cells.items()}
    filled = list(filter(None, first.values()))
    if filled == list(map(str, range(len(filled)))):  # pandas numbers columns that have no name.
        return True
    columns = [(first[own.name], own) for own in profiles(table, table.columns[:50], skip=1) if first[own.name]]
    texts = [cell for cell, own in columns if own.is_text]
    is_long = any(len(cell) > _LONGEST_NAME or len(cell.split()) > _MOST_WORDS_IN_A_NAME for cell in texts)
    if is_long and reading.is_former:
        return False
    if hint.matches(texts):
        return True
    is_like_the_rest = any(cell in own.values or (own.is_number and _NUMBER.fullmatch(cell)) for cell, own in columns)
    is_above_numbers = any(own.is_number and not _NUMBER.fullmatch(cell) for cell, own in columns)
    if is_like_the_rest and (is_long or not is_above_numbers):
        return False
    if usual is False and not reading.is_former:
        return is_above_numbers or hint.matches(filled) > 0
    new_labels = {cell: own for cell, own in columns if own.is_category}
    if not is_long:
        return is_above_numbers or usual is not False or bool(new_labels) or hint.matches(filled) > 0
    # A form's questions are as long as its answers, so only the other columns can show that they are a header.
    if is_above_numbers or hint.matches(filled) or any(map(_is_question, new_labels, new_labels.values())):
        return True
    if new_labels:
        reading.unsettled(
            f"{table.name}: its first row ({listing(filled, 3)}) may be a header, or the only example of its class. "
            f"Set {reading.prefix}header true or false."
        )
    return False


def _is_question(cell: str, labels: Profile) -> bool:
    is_wordier = all(cell.count(" ") > label.count(" ") and count > 1 for label, count in labels.values.items())
    return is_wordier or cell.endswith(("?", ":"))


def is_unnamed(column: str) -> bool:
    return bool(re.fullmatch(r"(v|x|c|f|col|column|field|var|unnamed)?\d+", plain(column)))


def had_header(trained: Sequence[str]) -> bool | None:
    """Tells from a run's saved column names whether its training table had a header."""
    return not any(re.fullmatch(r"column \d+", name) for name in trained) if trained else None


def likely_texts(table: Table) -> list[str]:
    """Finds the only text column. A few unnamed ones are taken for the parts of one text, like a title and a body."""
    found = [own.name for own in profiles(table, table.columns, to_end=False) if own.is_text]
    return found if len(found) == 1 or (len(found) <= _MOST_TEXTS_JOINED and all(map(is_unnamed, found))) else []


def as_typed(table: Table, columns: Sequence[str]) -> str:
    """Spells columns as a user would type them in an option."""
    return shlex.quote(",".join(c if table.has_header else str(table.columns.index(c) + 1) for c in columns))


def shown(table: Table, columns: Sequence[str]) -> str:
    """Lists columns for a message, with the start of each one's first cell."""
    first = next(iter(table.sample(1)), {})
    return f"{listing(columns, 6)} (as in {listing((_text(first.get(name))[:30] for name in columns), 6)})"
